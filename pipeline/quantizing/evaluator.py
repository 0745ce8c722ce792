"""The Evaluator that builds each model, and runs it in its real runtime."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import token_of
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.measuring.scoring import scoring_job
from calispan.pipeline.quantizing.builder import Builder
from calispan.pipeline.quantizing.feeds import Feed
from calispan.pipeline.quantizing.trial_log import TrialLog
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.scoring import joined
from calispan.tasks.graph import Graph
from calispan.tasks.graph.costs import Costs
from calispan.tasks.graph.parts import Parts
from calispan.tasks.inference.rewrites import SAMPLES_TO_CHECK, agree
from calispan.tasks.inference.sampling import sample_outputs
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.search.evaluator import Trial
from calispan.tasks.support.errors import CalispanError, ResourceError
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.work.build import Built
from calispan.tasks.work.score import Criteria


@dataclass(frozen=True, eq=False)
class RuntimeEvaluator:
    """Those for other samples share its builder, its log and the float model's outputs."""

    builder: Builder
    reference: ModelFiles
    """What every score is against. It computes what the user's own file does."""
    parts: Mapping[int, list[Parts]]
    """What each entry point is judged by."""
    costs: Costs
    feeds: Sequence[Feed]
    criteria: Criteria
    """Its metric is for the first feed."""
    log: TrialLog
    cache: Path | None
    """The folder for the float model's outputs, if the workers can reach one."""

    @property
    def graph(self) -> Graph:
        return self.builder.evidence.graph

    @property
    def samples(self) -> int:
        return len(self.feeds[0].dataset)

    @property
    def builds_quickly(self) -> bool:
        return self.builder.is_small

    def on(self, feeds: Sequence[Feed]) -> "RuntimeEvaluator":
        return replace(self, feeds=feeds)

    def on_fewer(self, count: int) -> "RuntimeEvaluator":
        return self.on([feed.some(count) for feed in self.feeds])

    def without_metric(self) -> "RuntimeEvaluator":
        return replace(self, criteria=Criteria((), language=self.criteria.language))

    def progress(
        self, activity: str, total: int
    ) -> AbstractContextManager[Callable[[int], object]]:
        return show_progress(
            self.builder.progress and total > 0, activity, total, unit="candidates"
        )

    def score(self, *recipes: Recipe) -> list[Trial]:
        keys = [f"{recipe.key}-{self._key}" for recipe in recipes]
        new = [x for x in dict(zip(keys, recipes, strict=True)).items() if not self.log.get(*x)]
        for start in range(0, len(new), size := self.builder.round_size):
            own = dict(new[start : start + size])
            for key, trial in zip(own, self.run(list(own.values())), strict=True):
                self.log.add(key, trial)
        return list(filter(None, map(self.log.get, keys, recipes)))

    def run(self, recipes: Sequence[Recipe]) -> list[Trial]:
        """Build and score one round of models, whatever is known about them."""
        built = self.builder.build(recipes)
        models = [each.files for each in built if isinstance(each, Built)]
        by_feed = [self._scored(feed, models) for feed in self.feeds] if models else []
        results, trials = zip(*by_feed, strict=True), []
        for recipe, each in zip(recipes, built, strict=True):
            if not isinstance(each, Built):
                trials.append(Trial(recipe, failure=each))
                continue
            found = next(results)
            failure = next((str(x) for x in found if isinstance(x, CalispanError)), "")
            scores = None if failure else joined([x for x in found if isinstance(x, Scores)])
            trials.append(Trial(recipe, each.outcome, scores, failure))
        return trials

    def float_scores(self) -> Scores:
        """Of the float model against itself."""
        (scores,) = self._scored(self.feeds[0], [self.reference])
        if isinstance(scores, CalispanError):
            raise scores
        return scores

    def keeps_function(self, recipe: Recipe) -> bool:
        """To spare memory, the two models run in turn."""
        few, prepared = self.on_fewer(SAMPLES_TO_CHECK).feeds, self.builder.prepared
        wanted = [sample_outputs(feed.into(prepared), feed.dataset) for feed in few]
        try:
            tuned = self.builder.tuned_float(recipe)
            found = [sample_outputs(feed.into(tuned), feed.dataset) for feed in few]
        except ResourceError:
            raise
        except CalispanError:
            return False
        tuned.discard(prepared)
        self.builder.tidy()
        parts = (self.parts[feed.into(prepared).model.entry] for feed in few)
        return all(agree(x, y, parts=own) for x, y, own in zip(wanted, found, parts, strict=True))

    @cached_property
    def _key(self) -> str:
        samples = ((feed.signature, tuple(feed.dataset.samples)) for feed in self.feeds)
        return token_of(*samples, bool(self.criteria.metric))

    def _scored(self, feed: Feed, models: Sequence[ModelFiles]) -> list[Scores | CalispanError]:
        reference, where = feed.into(self.reference), self.builder.where
        parts = self.parts[reference.model.entry]
        criteria = (self.criteria if feed is self.feeds[0] else Criteria(()))._replace(
            parts=parts, plain_kernels=self.builder.evidence.target.plain_kernels
        )
        entered = list(map(feed.into, models))
        job = scoring_job(feed.dataset, reference, entered, criteria, where, self.cache)
        # No part of it is saved, so fewer chunks lose nothing.
        size = default_chunk_size(feed.dataset, where.workers, runs_model=True, totals=True)
        return execute(replace(job, chunk_size=size), where)
