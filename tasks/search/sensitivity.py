"""Sensitivity: how much of the allowed noise each layer causes when it alone is quantized."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.graph import LAYERS, Graph, Kind
from calispan.tasks.graph.costs import holds_matrix
from calispan.tasks.schemes.scheme import FLOAT, Scheme
from calispan.tasks.search.evaluator import Evaluator, Trial, score_one
from calispan.tasks.targets.recipe import Recipe

# Layers are measured in groups, and the worst groups are split for as long as the budget lasts.
# So the number of builds does not grow with the model's depth.
_GROUPS, _SPLIT_INTO, _WORTH_SPLITTING, _SAMPLES = 12, 4, 0.05, 64
_BUILDS, _SLOW_BUILDS, _SLOW_SAMPLES = 48, 20, 8
_FOLLOWING = (Kind.RECTIFIER, Kind.RESHAPE, Kind.TRANSPOSE)


class Unit(NamedTuple):
    """What is raised together: an operator and those that only pass its result on; or an end,
    with the operators that join it from pieces.
    """

    operators: tuple[str, ...] = ()
    io: tuple[str, ...] = ()
    is_layer: bool = False
    """Whether its first operator has weights that can stay integers."""


class Harm(NamedTuple):
    share: float
    """Of the noise that the goal allows."""
    words: str = ""


def units_of(graph: Graph, recipe: Recipe, to: Scheme, free_io: bool) -> list[Unit]:
    """Those that `to` would make finer."""
    finer = [*recipe.target.hybrids, FLOAT]
    done = finer[finer.index(to) :] if to in finer else [to, *finer]
    chains: dict[str, list[str]] = {}
    for operator in graph.operators:
        if recipe.scheme(operator.name) not in done:
            source = operator.inputs[0] if operator.kind in _FOLLOWING else ""
            follows = source in chains and len(graph.readers[source]) == 1
            chains[operator.name] = [*(chains.pop(source) if follows else ()), operator.name]
    ends = []
    for name in (name for name, each in recipe.io.items() if free_io and each.scheme != FLOAT):
        # Pieces keep scales of their own only if they are joined as floats, and stay floats.
        joins = name in chains and graph.makers[chains[name][0]].kind is Kind.CONCAT
        ends.append(Unit(tuple(chains.pop(name)) if joins else (), (name,)))
    firsts = (graph.makers[chain[0]] for chain in chains.values())
    layers = {x.name for x in firsts if x.kind in LAYERS and holds_matrix(graph, x)}
    return [*(Unit(tuple(x), is_layer=x[0] in layers) for x in chains.values()), *ends]


def few_of(evaluator: Evaluator) -> Evaluator:
    """On as many samples as ranking needs."""
    return evaluator.on_fewer(_SAMPLES if evaluator.builds_quickly else _SLOW_SAMPLES)


def measure_harms(
    evaluator: Evaluator,
    goal: Goal,
    start: Trial,
    units: Sequence[Unit],
    raising: Callable[[Sequence[Unit]], Recipe],
    thorough: bool,
) -> dict[Unit, Harm]:
    few, budget = few_of(evaluator), _BUILDS if thorough else _SLOW_BUILDS
    rest = score_one(few, raising(units)).scores
    floor = {part[:2]: part.noise for part in rest.parts if not part.fault} if rest else {}
    waiting = _split(units, len(units) if len(units) <= budget // 2 else _GROUPS)
    measured: dict[tuple[Unit, ...], Harm] = {}
    with evaluator.progress("Measuring", budget) as advance:
        while waiting:
            recipes = [raising([x for x in units if x not in group]) for group in map(set, waiting)]
            for group, trial in zip(waiting, few.score(*recipes), strict=True):
                measured[group] = _harm(trial, floor, goal, start)
            advance(len(waiting))
            budget, waiting = budget - len(waiting), []
            wide = [x for x, harm in measured.items() if x[1:] and harm.share > _WORTH_SPLITTING]
            if wide and budget >= _SPLIT_INTO:
                worst = max(wide, key=lambda group: measured[group].share)
                waiting = _split(worst, _SPLIT_INTO)
                del measured[worst]
        advance(budget)
    return {
        unit: Harm(harm.share / len(group), "" if group[1:] else harm.words)
        for group, harm in measured.items()
        for unit in group
    }


def _harm(trial: Trial, floor: Mapping[tuple[str, str], float], goal: Goal, start: Trial) -> Harm:
    """`floor` is each part's noise from what cannot be raised."""
    if not trial.scores:
        return Harm(math.inf, f"quantizing it fails: {trial.failure.rstrip('.')}")
    harms = [Harm(0)]
    for part, limit in zip(trial.scores.parts, _allowed(trial.scores, goal, start), strict=True):
        fixed = floor.get(part[:2], 0)
        if limit < math.inf:
            share = (part.noise - fixed) / max(limit - fixed, limit / 10)
            harms.append(Harm(share, f"{part} when it alone is quantized"))
    # The whole and its pieces come first, and say more than a channel that fares much the same.
    worst = max(harm.share for harm in harms)
    return Harm(worst, next(harm.words for harm in harms if harm.share >= worst / 2))


def _allowed(scores: Scores, goal: Goal, start: Trial) -> list[float]:
    # A layer's own noise varies more from sample to sample than that of all together.
    known = {part[:2]: part for part in start.scores.parts} if start.scores else {}
    limits = [goal.allowed_noise(known.get(part[:2], part)) for part in scores.parts]
    if not goal.metric_flag:
        return limits
    # Accuracy moves in steps that are too coarse to rank by, so aim at a quarter of the noise.
    now = {key: part.noise or 1 for key, part in known.items() if part.part == "whole"}
    return [
        min(limit, now.get(part[:2], math.inf) / 4)
        for part, limit in zip(scores.parts, limits, strict=True)
    ]


def _split(units: Sequence[Unit], count: int) -> list[tuple[Unit, ...]]:
    places = np.array_split(np.arange(len(units)), min(count, len(units)))
    return [tuple(units[place] for place in part) for part in places]
