"""Mixed precision: find the fewest operators that need more precision for a model to meet a goal.

Layers are raised in order of harm for their cost until the goal is met. Then each is put back, if
it can be spared.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.goal import Goal
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.search.evaluator import Evaluator, Trial, score_one
from calispan.tasks.search.sensitivity import Harm, Unit, measure_harms
from calispan.tasks.targets.recipe import Decision, Reason, Recipe

_MOST_PUT_BACK, _MOST_PUT_BACK_SLOWLY = 24, 2
_PREDICTIONS, _CLOSE_ENOUGH, _LEAST_SHARE = 4, 8, 1e-9
_LAYER_COST_IN_REPAIR = 0.5  # A fault lies in few layers, whatever their size.


class Raised(NamedTuple):
    units: list[Unit]
    trial: Trial
    harms: Mapping[Unit, Harm]


def raising(
    recipe: Recipe, to: Scheme, harms: Mapping[Unit, Harm], units: Sequence[Unit]
) -> Recipe:
    decided = {x: Decision(to, Reason.MEASURED, harms.get(x, Harm(0)).words) for x in units}
    operators = {name: each for unit, each in decided.items() for name in unit.operators}
    io = {name: each for unit, each in decided.items() for name in unit.io}
    return replace(recipe, operators={**recipe.operators, **operators}, io={**recipe.io, **io})


def raise_fewest(
    evaluator: Evaluator, goal: Goal, start: Trial, to: Scheme, units: Sequence[Unit]
) -> Raised:
    """`start` is the model that falls short. If nothing is enough, all units are raised."""
    harms: dict[Unit, Harm] = {}
    recipe_for, target = partial(raising, start.recipe, to, harms), start.recipe.target
    everything = score_one(evaluator, recipe_for(units))
    if not units or not everything.meets(goal):
        return Raised(list(units), everything, harms)
    harms |= measure_harms(evaluator, goal, start, units, recipe_for)

    def cost(unit: Unit) -> float:
        base = _LAYER_COST_IN_REPAIR if goal.ruin_only else target.layer_cost
        share = evaluator.costs.multiply_add_share(unit.operators) or 0
        return base + share + target.io_cost * len(unit.io)

    ranked = sorted(units, key=lambda unit: -harms[unit].share / cost(unit))
    tries = _MOST_PUT_BACK if evaluator.builds_quickly else _MOST_PUT_BACK_SLOWLY
    left = len(ranked).bit_length() + tries
    with evaluator.progress("Searching", left) as advance:

        def tried(chosen: Sequence[Unit]) -> Trial:
            nonlocal left
            advance(min(1, left))
            left = max(0, left - 1)
            return score_one(evaluator, recipe_for(chosen))

        shares = np.array([harms[unit].share for unit in ranked])
        known = {0: start, len(ranked): everything}
        count = _shortest(
            goal, shares, known, lambda n: tried(ranked[:n]), evaluator.builds_quickly
        )
        chosen = _put_back(ranked[:count], lambda x: tried(x).meets(goal), harms, tries)
        advance(left)
    return Raised(chosen, score_one(evaluator, recipe_for(chosen)), harms)


def _put_back(
    chosen: list[Unit],
    enough: Callable[[Sequence[Unit]], bool],
    harms: dict[Unit, Harm],
    tries: int,
) -> list[Unit]:
    """Try blocks first, since a culprit that measurement missed brings many others with it."""
    size = max(1, (len(chosen) - 1) // 2)
    while tries and len(chosen) > 1:
        # The last one was needed when it was added.
        for stop in range(len(chosen) - (size > 1), 0, -size):
            if not tries:
                break
            fewer, tries = chosen[: max(0, stop - size)] + chosen[stop:], tries - 1
            if enough(fewer):
                chosen = fewer
            elif size > 1:
                break
        if size == 1:
            break
        size //= 2
    for unit in [unit for unit in chosen if len(unit.operators) > 1][: min(tries, 4)]:
        first = Unit(unit.operators[:1])
        harms[first] = harms[unit]
        fewer = [first if each == unit else each for each in chosen]
        chosen = fewer if enough(fewer) else chosen
    return chosen


def _shortest(
    goal: Goal,
    shares: NDArray[np.float64],
    known: dict[int, Trial],
    tried: Callable[[int], Trial],
    exactly: bool,
) -> int:
    """The least count of units that is enough, given that all are and none is not.

    Noises add up, so the measured `shares` predict the count. Halving takes over where they fail.
    """
    low, high = sorted(known)
    removed = np.cumsum([0, *np.nan_to_num(shares, posinf=0).clip(_LEAST_SHARE)])
    while high - low > (1 if exactly else max(1, high // _CLOSE_ENOUGH)):
        above, below = (_excess(goal, known[count]) for count in (low, high))
        count = (low + high) // 2 if len(known) > 2 else 1  # One culprit is a common case.
        if len(known) - 2 < _PREDICTIONS and below <= 1 < above < math.inf:
            needed = np.interp(1, [below, above], removed[[high, low]])
            count = int(np.clip(np.searchsorted(removed, needed), low + 1, high - 1))
        known[count] = tried(count)
        low, high = (low, count) if known[count].meets(goal) else (count, high)
    return high


def _excess(goal: Goal, trial: Trial) -> float:
    """The worst part's noise, as a multiple of what is allowed."""
    with np.errstate(over="ignore"):
        return float(np.power(10.0, -trial.slack(goal) / 10))
