"""Find, by measurement, the fewest operators that need more precision for a model to meet a goal.

Each layer is quantized alone, and the noise that it then causes is its *harm*. Layers are raised in
order of harm for their cost until the goal is met, and then each is put back if it can be spared.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.jobs.quantize.trials import Trial, Trials
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.recipe import FLOAT, Decision, Recipe
from calispan.tasks.core.scores import Scores
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.costs import Costs

# Layers are measured in groups, and a group is split only if it uses this share of what is allowed.
_GROUPS, _SPLIT_INTO, _WORTH_SPLITTING = 12, 4, 0.05
_SAMPLES_FOR_HARM = 64
_MOST_PUT_BACK = 24
# As shares of all multiply-adds: what it costs to raise any layer at all, and to change an end.
_BASE_COST_IN_REPAIR, _BASE_COST, _END_COST = 0.5, 0.005, 1.0
_FOLLOWING = (Kind.RECTIFIER, Kind.RESHAPE, Kind.TRANSPOSE)


class Unit(NamedTuple):
    """What is raised together: an operator and those that only pass its result on, or an end."""

    operators: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()


class Harm(NamedTuple):
    share: float
    """Of the noise that the goal allows."""
    words: str = ""


def units_of(graph: Graph, recipe: Recipe, to: str, free_ends: bool) -> list[Unit]:
    chains: dict[str, list[str]] = {}
    for operator in graph.operators:
        if recipe.precision(operator.name) not in (to, FLOAT):
            source = operator.inputs[0] if operator.kind in _FOLLOWING else ""
            follows = source in chains and len(graph.readers[source]) == 1
            chains[operator.name] = [*(chains.pop(source) if follows else ()), operator.name]
    ends = [name for name, end in recipe.ends.items() if free_ends and end.dtype != FLOAT]
    return [*(Unit(tuple(chain)) for chain in chains.values()), *(Unit(ends=(x,)) for x in ends)]


@dataclass
class Search:
    trials: Trials
    costs: Costs
    goal: Goal
    start: Trial
    """The model that falls short."""
    to: str
    """The precision that operators are raised to."""
    progress: bool = False
    _harms: dict[Unit, Harm] = field(default_factory=dict)

    def meets(self, trial: Trial) -> bool:
        return bool(trial.scores and not self.goal.shortfalls(trial.scores))

    def raising(self, units: Sequence[Unit]) -> Recipe:
        recipe = self.start.recipe
        for unit in units:
            why = self._harms.get(unit, Harm(0)).words or "its noise adds to that of other layers"
            recipe = recipe.deciding(Decision(self.to, why), unit.operators, unit.ends)
        return recipe

    def fewest(self, units: Sequence[Unit]) -> tuple[list[Unit], Trial]:
        """The units to raise and the model that this gives; or all, and that model, if it fails."""
        best = self.trials.one(self.raising(units))
        if not units or not self.meets(best):
            return list(units), best
        self._measure(units)
        ranked = sorted(units, key=lambda unit: -self._harms[unit].share / self._cost(unit))

        def enough(chosen: Sequence[Unit]) -> bool:
            nonlocal best
            trial = self.trials.one(self.raising(chosen)) if chosen else self.start
            best = trial if self.meets(trial) else best
            return best is trial

        chosen = ranked[: _shortest(len(ranked), lambda count: enough(ranked[:count]))]
        chosen = self._put_back(chosen, enough)
        return chosen, best._replace(recipe=self.raising(chosen))

    def mildest(self, units: Sequence[Unit]) -> Unit | None:
        return min(units, key=lambda unit: self._harms[unit].share, default=None)

    def _put_back(self, chosen: list[Unit], enough: Callable[[Sequence[Unit]], bool]) -> list[Unit]:
        """Try blocks first, since a culprit that measurement missed brings many others with it."""
        tries, size = _MOST_PUT_BACK, max(1, (len(chosen) - 1) // 2)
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
            self._harms[first] = self._harms[unit]
            fewer = [first if each == unit else each for each in chosen]
            chosen = fewer if enough(fewer) else chosen
        return chosen

    def _cost(self, unit: Unit) -> float:
        base = _BASE_COST_IN_REPAIR if self.goal.ruin_only else _BASE_COST
        share = self.costs.multiply_add_share(unit.operators) or 0
        return base + share + _END_COST * len(unit.ends)

    def _measure(self, units: Sequence[Unit]) -> None:
        trials = self.trials.on_fewer(_SAMPLES_FOR_HARM)
        rest = trials.one(self.raising(units)).scores
        floor = {part[:2]: part.noise for part in rest.parts if not part.fault} if rest else {}
        groups = _split(units, len(units) if len(units) <= 2 * _GROUPS else _GROUPS)
        with show_progress(self.progress, "Measuring", len(units), unit="layers") as advance:
            while groups:
                recipes = [self.raising([x for x in units if x not in group]) for group in groups]
                measured, groups = zip(groups, trials.run(recipes), strict=True), []
                for group, trial in measured:
                    share, words = self._harm(trial, floor)
                    if len(group) > 1 and share > _WORTH_SPLITTING:
                        groups += _split(group, _SPLIT_INTO)
                    else:
                        harm = Harm(share / len(group), "" if group[1:] else words)
                        self._harms |= dict.fromkeys(group, harm)
                        advance(len(group))

    def _harm(self, trial: Trial, floor: Mapping[tuple[str, str], float]) -> Harm:
        """`floor` is each part's noise from what cannot be raised."""
        if not trial.scores:
            return Harm(math.inf, f"quantizing it fails: {trial.failure.rstrip('.')}")
        harms = [Harm(0)]
        for part, limit in zip(trial.scores.parts, self._allowed(trial.scores), strict=True):
            fixed = floor.get(part[:2], 0)
            if limit < math.inf:
                share = (part.noise - fixed) / max(limit - fixed, limit / 10)
                harms.append(Harm(share, f"{part} when it alone is quantized"))
        return max(harms, key=lambda harm: harm.share)

    def _allowed(self, scores: Scores) -> list[float]:
        # A layer's own noise varies more from sample to sample than that of all together.
        known = {part[:2]: part for part in self.start.scores.parts} if self.start.scores else {}
        limits = [self.goal.allowed_noise(known.get(part[:2], part)) for part in scores.parts]
        if self.goal.max_drop is None or not self.start.scores:
            return limits
        # Accuracy moves in steps that are too coarse to rank by, so aim at a quarter of the noise.
        now = {
            (p.output, p.part): p.noise or 1 for p in self.start.scores.parts if p.part == "whole"
        }
        return [
            min(limit, now.get((part.output, part.part), math.inf) / 4)
            for part, limit in zip(scores.parts, limits, strict=True)
        ]


def _split(units: Sequence[Unit], count: int) -> list[list[Unit]]:
    places = np.array_split(np.arange(len(units)), min(count, len(units)))
    return [[units[place] for place in part] for part in places]


def _shortest(most: int, enough: Callable[[int], bool]) -> int:
    """The least count that is enough, given that `most` is and 0 is not. It is usually small."""
    low, high = 0, 1
    while high < most and not enough(high):
        low, high = high, 2 * high
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
