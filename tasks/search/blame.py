"""Blame: the layers whose precision would restore the most accuracy, as tried."""

from functools import partial
from itertools import combinations
from typing import NamedTuple

from calispan.tasks.core.goal import Goal
from calispan.tasks.search.evaluator import Evaluator, Trial
from calispan.tasks.search.mixed_precision import raising
from calispan.tasks.search.sensitivity import Unit, few_of, measure_harms, units_of

_BLAMED, _SUSPECTS, _ONE_BIT_DB = 3, 5, 6


class Blamed(NamedTuple):
    unit: Unit
    gain_db: float
    """With it and all before it raised."""


def blamed(evaluator: Evaluator, start: Trial) -> list[Blamed]:
    """A layer's own harm only makes it a suspect, since a neighbour may round the same tensor."""
    recipe, before = start.recipe, start.scores.sqnr_db if start.scores else None
    if before is None or not abs(before) < 200 or not recipe.target.fallbacks:
        return []
    to, goal = recipe.target.fallbacks[0], Goal(sound=False, min_sqnr=before + _ONE_BIT_DB)
    if len(units := units_of(evaluator.graph, recipe, to, False)) < 2:
        return []
    recipe_for, few = partial(raising, recipe, to, {}), few_of(evaluator)
    harms = measure_harms(evaluator, goal, start, units, recipe_for, thorough=False)
    suspects = sorted(units, key=lambda unit: -harms[unit].share)[:_SUSPECTS]
    # Raising all would leave nothing quantized.
    groups = list(combinations(suspects, min(_BLAMED, len(units) - 1)))
    scores = list(map(_decibels, few.score(*map(recipe_for, groups))))
    chosen = groups[scores.index(max(scores))]
    trials = evaluator.score(*(recipe_for(chosen[: i + 1]) for i in range(len(chosen))))
    found = [Blamed(x, _decibels(y) - before) for x, y in zip(chosen, trials, strict=True)]
    return found[: max(range(len(found)), key=lambda i: found[i].gain_db) + 1]


def _decibels(trial: Trial) -> float:
    return min(trial.scores.sqnr_db or 0, 200) if trial.scores else -200
