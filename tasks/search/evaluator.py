"""Evaluator: all that a search can ask about recipes."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple, Protocol

from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.graph import Graph
from calispan.tasks.graph.costs import Costs
from calispan.tasks.targets.recipe import Recipe


class Trial(NamedTuple):
    """One recipe's model, as it fared on some samples."""

    recipe: Recipe
    outcome: Outcome | None = None
    scores: Scores | None = None
    failure: str = ""
    """Why there are no scores."""

    def meets(self, goal: Goal) -> bool:
        return bool(self.scores and not goal.shortfalls(self.scores))

    def slack(self, goal: Goal) -> float:
        """The decibels that its worst part has to spare."""
        return min(map(goal.slack, self.scores.parts), default=0) if self.scores else -math.inf

    def merit(self, goal: Goal, handicap_db: float = 0) -> tuple[float, ...]:
        """Higher is better."""
        if not (scores := self.scores):
            return (-1,)
        decibels, agreement = scores.merit
        meets = not goal.asks_more or self.meets(replace(goal, sound=False))
        sound = meets and not scores.ruined, not scores.ruined, not scores.poor_parts
        return *sound, decibels - handicap_db, agreement


class Evaluator(Protocol):
    """Scores recipes on one set of samples. It remembers, so asking again costs nothing."""

    @property
    def graph(self) -> Graph: ...

    @property
    def costs(self) -> Costs: ...

    @property
    def samples(self) -> int: ...

    @property
    def builds_quickly(self) -> bool:
        """Whether the model is so small that a search can be thorough."""

    def on_fewer(self, count: int) -> "Evaluator": ...

    def score(self, *recipes: Recipe) -> list[Trial]: ...

    def keeps_function(self, recipe: Recipe) -> bool:
        """Whether the float model gives the same after the recipe's steps."""

    def progress(
        self, activity: str, total: int
    ) -> AbstractContextManager[Callable[[int], object]]:
        """Gives the function that counts more of those models as tried."""


def score_one(evaluator: Evaluator, recipe: Recipe) -> Trial:
    return evaluator.score(recipe)[0]
