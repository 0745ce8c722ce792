"""Build recipes into models, and score them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.jobs.quantize.feeds import Feed
from calispan.pipeline.jobs.quantize.tuner import Tuner
from calispan.pipeline.jobs.scoring import scoring_job
from calispan.tasks.backends import backend_for, derived, with_content
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.scores import Scores, joined
from calispan.tasks.graph import Graph
from calispan.tasks.graph.parts import output_parts
from calispan.tasks.inference.rewrites import agree, check_same
from calispan.tasks.inference.sampling import sample_outputs
from calispan.tasks.models.model import Loaded, Model
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.support.memory import release_memory
from calispan.tasks.work.build import build_chunk, built_models
from calispan.tasks.work.score import Criteria

# A round holds all of its models, and a session of each, at once.
_ROUND_BYTES, _MOST_IN_A_ROUND = 320 * 2**20, 64
_SAMPLES_TO_CHECK = 4
_PROCESSES_FROM_OPERATORS = 1500  # In all of a round's models. Fewer do not repay the start-up.


class Trial(NamedTuple):
    recipe: Recipe
    built: Built | None = None
    scores: Scores | None = None
    failure: str = ""
    """Why there are no scores."""


def merit(trial: Trial, goal: Goal, handicap_db: float = 0) -> tuple[float, ...]:
    """Higher is better."""
    scores = trial.scores
    if not scores:
        return (-1,)
    decibels, agreement = scores.merit
    meets = not goal.asks_more or not replace(goal, sound=False).shortfalls(scores)
    sound = meets and not scores.ruined, not scores.ruined, not scores.poor_parts
    return *sound, decibels - handicap_db, agreement


@dataclass(frozen=True)
class Trials:
    original: Model
    """The user's own file, which every score is against."""
    prepared: Loaded
    """The float model that they are built from."""
    graph: Graph
    feeds: Sequence[Feed]
    judge: Criteria
    """Its metric is for the first feed."""
    where: Scheduler
    tuner: Tuner

    def on(self, feeds: Sequence[Feed]) -> "Trials":
        return replace(self, feeds=feeds)

    def on_fewer(self, count: int) -> "Trials":
        return self.on([feed.some(count) for feed in self.feeds])

    def without_metric(self) -> "Trials":
        return replace(self, judge=Criteria(()))

    def rescored(self, trial: Trial) -> Trial:
        """A model that was scored on other samples."""
        if not trial.built:
            return self.one(trial.recipe)
        return next(self._tried([trial.recipe], [trial.built], False))

    def check_preparation(self) -> None:
        """That the prepared model gives what the user's own does."""
        if self.prepared.model.file_digest != self.original.file_digest:
            original = with_content(self.original)
            for feed in self.on_fewer(_SAMPLES_TO_CHECK).feeds:
                found = (
                    sample_outputs(feed.into(x), feed.dataset) for x in (original, self.prepared)
                )
                check_same(original, *found)

    def float_scores(self) -> Scores:
        """Of the float model against itself."""
        (scores,) = self._scored(self.feeds[0], [self._reference], False)
        if isinstance(scores, CalispanError):
            raise scores
        return scores

    @property
    def _reference(self) -> Loaded:
        same = self.prepared.model.file_digest == self.original.file_digest
        return self.prepared if same else with_content(self.original)

    def tuned_float(self, recipe: Recipe) -> Loaded:
        """The float model after the recipe's steps that keep its function."""
        edits, model = self.tuner.float_edits(recipe), self.prepared.model
        if not edits.layers:
            return self.prepared
        release_memory(self.prepared)
        content = backend_for(model.format).edit(self.prepared, edits)
        release_memory(self.prepared)
        return derived(model, content)

    def keeps_function(self, recipe: Recipe) -> bool:
        """Whether that model gives what the original does. To spare memory, they run in turn."""
        few = self.on_fewer(_SAMPLES_TO_CHECK).feeds
        wanted = [sample_outputs(feed.into(self.prepared), feed.dataset) for feed in few]
        try:
            tuned = self.tuned_float(recipe)
            found = [sample_outputs(feed.into(tuned), feed.dataset) for feed in few]
        except CalispanError:
            return False
        return all(map(agree, wanted, found))

    def one(self, recipe: Recipe) -> Trial:
        return next(self.run([recipe]))

    def run(self, recipes: Sequence[Recipe], progress: bool = False) -> Iterator[Trial]:
        size = max(2, min(_MOST_IN_A_ROUND, _ROUND_BYTES // len(self.prepared.content)))
        for start in range(0, len(recipes), size):
            yield from self._round(recipes[start : start + size], progress)

    def _round(self, recipes: Sequence[Recipe], progress: bool) -> Iterator[Trial]:
        release_memory(self.prepared)
        return self._tried(recipes, self._build(recipes, progress), progress)

    def _tried(
        self, recipes: Sequence[Recipe], built: Sequence[Built | CalispanError], progress: bool
    ) -> Iterator[Trial]:
        models: dict[int, Loaded] = {}
        results: dict[int, Scores | CalispanError] = {}
        for position, each in enumerate(built):
            try:
                if isinstance(each, CalispanError):
                    raise each
                models[position] = derived(self.prepared.model, each.content, "the quantized model")
            except CalispanError as error:
                results[position] = error
        release_memory(self.prepared)
        if models:
            scored = [self._scored(feed, list(models.values()), progress) for feed in self.feeds]
            results |= zip(models, map(_joined, *scored), strict=True)
        for position, (recipe, each) in enumerate(zip(recipes, built, strict=True)):
            result, model = results[position], each if isinstance(each, Built) else None
            if isinstance(result, Scores):
                yield Trial(recipe, model, result)
            else:
                yield Trial(recipe, model, failure=str(result))

    def _scored(
        self, feed: Feed, models: Sequence[Loaded], progress: bool
    ) -> list[Scores | CalispanError]:
        reference = feed.into(self._reference)
        judge = self.judge if feed is self.feeds[0] else Criteria(())
        judge = judge._replace(parts=output_parts(self.graph, reference.model.entry))
        job = scoring_job(feed.dataset, reference, list(map(feed.into, models)), judge, self.where)
        return execute(job, self.where, progress)

    def _build(self, recipes: Sequence[Recipe], progress: bool) -> list[Built | CalispanError]:
        model = self.prepared.model
        long = len(recipes) * model.operators >= _PROCESSES_FROM_OPERATORS
        job = Job(
            name="quantize",
            activity="Quantizing",
            rows=[(recipe, self.tuner.edits(recipe)) for recipe in recipes],
            chunk_size=1,
            work=partial(build_chunk, model),
            merge=None,
            finish=partial(built_models, len(recipes)),
            models=[self.prepared],
            unit="candidates",
            needs_processes=long and backend_for(model.format).BUILDS_IN_PYTHON,
        )
        return execute(job, self.where, progress)


def _joined(*results: Scores | CalispanError) -> Scores | CalispanError:
    failures = [each for each in results if isinstance(each, CalispanError)]
    return failures[0] if failures else joined([x for x in results if isinstance(x, Scores)])
