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
from calispan.tasks.schemes.scheme import FLOAT, Scheme
from calispan.tasks.search.acceptance import has_integer_layer
from calispan.tasks.search.evaluator import Evaluator, Trial, score_one
from calispan.tasks.search.sensitivity import Harm, Unit, few_of, measure_harms, units_of
from calispan.tasks.targets.recipe import Decision, Reason, Recipe

_MOST_PUT_BACK, _MOST_PUT_BACK_SLOWLY = 24, 2
_PREDICTIONS, _CLOSE_ENOUGH, _LEAST_SHARE = 4, 8, 1e-9
_ROOM_DB, _MOST_LOWERED, _FEW = 2, 4, 24
_LIGHT = 5e7  # Multiply-adds. Beyond that, running a candidate takes longer than building it.
_SHALLOW = 500  # Operators. Beyond that, building a candidate is slow too.
_PIECES_COST = 0.02  # As a share of that of any other float output, since no layer can mend it.
_LAYER_COST_IN_REPAIR = 0.5  # A fault lies in few layers, whatever their size.


class Raised(NamedTuple):
    units: list[Unit]
    trial: Trial
    harms: Mapping[Unit, Harm]


def raising(
    recipe: Recipe, to: Scheme, harms: Mapping[Unit, Harm], units: Sequence[Unit]
) -> Recipe:
    """A hybrid scheme is for layers. What has no weights then gets floats."""
    operators, io = dict(recipe.operators), dict(recipe.io)
    for unit in units:
        decision = Decision(to, Reason.MEASURED, harms.get(unit, Harm(0)).words)
        plain = decision._replace(scheme=FLOAT) if to.is_hybrid else decision
        operators |= dict.fromkeys(unit.operators, plain)
        operators |= dict.fromkeys(unit.operators[: unit.is_layer], decision)
        io |= dict.fromkeys(unit.io, plain)
    return replace(recipe, operators=operators, io=io)


def raise_cheapest(
    evaluator: Evaluator, goal: Goal, start: Trial, to: Scheme, free_io: bool
) -> Raised:
    """Before layers go to float, they are tried with integer weights and float results."""
    graph, recipe = evaluator.graph, start.recipe
    levels = [*(recipe.target.hybrids if to == FLOAT else ()), to]
    # A scheme that barely meets the goal would take nearly every layer.
    easily, few = replace(goal, extra_db=goal.extra_db + _ROOM_DB), few_of(evaluator)
    cheaper: list[Scheme] = []
    for level in levels:
        units = units_of(graph, recipe, level, free_io)
        if level.is_hybrid:
            has_layers = any(unit.is_layer for unit in units)
            most = score_one(few, raising(recipe, level, {}, units)) if has_layers else start
            # What is not enough for all layers may still do for some, if trying is cheap.
            cheaper += [level] * (evaluator.builds_quickly or most.meets(goal))
            if not has_layers or not most.meets(easily):
                continue
        found = raise_fewest(evaluator, goal, start, level, units)
        if found.trial.meets(goal):
            for each in (x for x in reversed(cheaper) if x != level):
                found = _lowered(evaluator, goal, found, each)
            if has_integer_layer(evaluator, found.trial):
                break
    return found


def _lowered(evaluator: Evaluator, goal: Goal, found: Raised, to: Scheme) -> Raised:
    """Not every layer that was raised needs so much. All are tried, and then the dearest."""
    costs, (units, trial, harms) = evaluator.costs, found
    share = costs.multiply_add_share if to.activations else costs.weight_share
    layers = sorted((x for x in units if x.is_layer), key=lambda x: -(share(x.operators) or 0))
    dearest = layers[: _MOST_LOWERED * evaluator.builds_quickly] if layers[1:] else []
    for group in filter(None, (layers, *([unit] for unit in dearest))):
        if (tried := score_one(evaluator, raising(trial.recipe, to, harms, group))).meets(goal):
            trial = tried
            if group is layers:
                break
    return Raised(units, trial, harms)


def raise_fewest(
    evaluator: Evaluator, goal: Goal, start: Trial, to: Scheme, units: Sequence[Unit]
) -> Raised:
    """`start` is the model that falls short. If nothing is enough, all units are raised."""
    harms: dict[Unit, Harm] = {}
    recipe_for, target = partial(raising, start.recipe, to, harms), start.recipe.target
    everything = score_one(evaluator, recipe_for(units))
    if not units or not everything.meets(goal):
        return Raised(list(units), everything, harms)
    # One dynamic layer too many costs next to nothing, so it is not worth a long search.
    is_light = evaluator.builds_quickly and sum(evaluator.costs.multiply_adds.values()) < _LIGHT
    thorough = is_light and not (to.is_hybrid and to.activations and units[_FEW:])
    measure = partial(measure_harms, evaluator, goal, start, units, recipe_for)
    # A deep model builds slowly, which is worth the wait only to single out a few culprits.
    if not thorough or len(evaluator.graph.operators) > _SHALLOW:
        harms |= measure(False)
        thorough = thorough and _is_concentrated(harms)
    if thorough:
        harms |= measure(True)

    def cost(unit: Unit) -> float:
        base = _LAYER_COST_IN_REPAIR if goal.ruin_only else target.layer_cost
        share = evaluator.costs.multiply_add_share(unit.operators) or 0
        size = evaluator.costs.weight_share(unit.operators) if to == FLOAT else 0
        ends = len(unit.io) * (_PIECES_COST if unit.operators else 1)
        return base + share + (size or 0) + target.io_cost * ends

    ranked = sorted(units, key=lambda unit: -harms[unit].share / cost(unit))
    tries = _MOST_PUT_BACK if thorough else _MOST_PUT_BACK_SLOWLY
    left = len(ranked).bit_length() + tries
    with evaluator.progress("Searching", left) as advance:

        def tried(chosen: Sequence[Unit]) -> Trial:
            nonlocal left
            advance(min(1, left))
            left = max(0, left - 1)
            return score_one(evaluator, recipe_for(chosen))

        shares = np.array([harms[unit].share for unit in ranked])
        known = {0: start, len(ranked): everything}
        count = _shortest(goal, shares, known, lambda n: tried(ranked[:n]), thorough)
        # Where builds are slow, only a culprit that measurement missed is worth looking for.
        if not evaluator.builds_quickly and len(known) - 2 <= _PREDICTIONS:
            tries = 0
        chosen = _put_back(ranked[:count], lambda x: tried(x).meets(goal), harms, tries)
        advance(left)
    return Raised(chosen, score_one(evaluator, recipe_for(chosen)), harms)


def _is_concentrated(harms: Mapping[Unit, Harm]) -> bool:
    """Whether a quarter of the units do three quarters of the harm."""
    shares = np.sort([harm.share for harm in harms.values()]).clip(0)
    mild, worst = np.split(shares, [len(shares) * 3 // 4])
    return bool(worst.sum() >= 3 * mild.sum())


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
        first = unit._replace(operators=unit.operators[:1])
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
