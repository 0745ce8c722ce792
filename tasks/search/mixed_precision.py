"""Mixed precision: find the fewest operators that need more precision for a model to meet a goal.

Layers are raised in order of harm for their cost until the goal is met. Then each is put back, if
it can be spared.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from calispan.tasks.core.goal import Goal
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.search.evaluator import Evaluator, Trial, score_one
from calispan.tasks.search.sensitivity import Harm, Unit, measure_harms
from calispan.tasks.targets.recipe import Decision, Reason, Recipe

_MOST_PUT_BACK, _MOST_PUT_BACK_SLOWLY = 24, 4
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

        def enough(chosen: Sequence[Unit]) -> bool:
            nonlocal left
            advance(min(1, left))
            left = max(0, left - 1)
            return score_one(evaluator, recipe_for(chosen)).meets(goal)

        chosen = ranked[: _shortest(len(ranked), lambda count: enough(ranked[:count]))]
        chosen = _put_back(chosen, enough, harms, tries)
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
            fewer = chosen[: max(0, stop - size)] + chosen[stop:]
            if not (tries := tries - 1):
                break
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


def _shortest(most: int, enough: Callable[[int], bool]) -> int:
    """The least count that is enough, given that `most` is and 0 is not."""
    low, high = (0, 1) if enough(1) else (1, most)  # One culprit is a common case.
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
