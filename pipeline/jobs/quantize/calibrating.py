"""The recording stage of `quantize`, and how it divides the samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import entry_fingerprint, token_of
from calispan.pipeline.execution.kept import Kept
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.jobs.caveats import Doubts, warn_about_model, warn_if_blank
from calispan.pipeline.jobs.plan import plan
from calispan.pipeline.jobs.quantize.feeds import Feed
from calispan.pipeline.jobs.quantize.request import prepared_names
from calispan.pipeline.jobs.quantize.tuner import STATISTICS
from calispan.tasks.core.model import Loaded, Model
from calispan.tasks.core.runs import Runs, concatenate, origins_of, take_columns, take_rows
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.methods import METHODS, statistics_for
from calispan.tasks.statistics import statistic_named

_SAVED_CHUNKS_PER_WORKER, _LARGEST_CHUNK = 4, 256
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_SCORED = 4, 8, 256
FEWEST_TO_HOLD_OUT = _HELD_OUT_SHARE * _FEWEST_HELD_OUT


def divide(feed: Feed) -> tuple[Feed, Feed]:
    """The samples to calibrate with, and the held-out ones."""
    shuffled, count = (
        _shuffled(feed.dataset),
        min(len(feed.dataset) // _HELD_OUT_SHARE, _MOST_SCORED),
    )
    return _only(feed, shuffled[count:]), _only(feed, shuffled[:count])


def some_to_score(feed: Feed) -> Feed:
    """For when none are held out."""
    return _only(feed, _shuffled(feed.dataset)[:_MOST_SCORED])


def _shuffled(dataset: Dataset) -> list[int]:
    """At random, since data is often sorted by class."""
    return list(np.random.default_rng(0).permutation(np.asarray(dataset.samples)).tolist())


def _only(feed: Feed, samples: list[int]) -> Feed:
    return feed._replace(dataset=replace(feed.dataset, samples=tuple(sorted(samples))))


@dataclass(frozen=True)
class Calibrator:
    model: Model
    """The user's own file."""
    prepared: Loaded
    where: Scheduler
    progress: bool
    kept: Kept | None

    def record(self, feeds: Sequence[Feed], statistics: tuple[str, ...], hold_out: bool) -> Runs:
        """At least these statistics, of all but the held-out samples."""
        warn_about_model(feeds[0].dataset, self.prepared.model)
        if self.kept:
            parts, wholes = zip(*(self._for_any_try(feed) for feed in feeds), strict=True)
            self.kept.finish(self._as_the_users(concatenate(wholes)))
            runs = concatenate(parts if hold_out else wholes)
        else:
            chosen = (divide(feed)[0] if hold_out else feed for feed in feeds)
            runs = concatenate([self._record(feed, statistics) for feed in chosen])
        warn_if_blank(runs, feeds[0].dataset)
        doubts = Doubts([runs])
        doubts.warn_about_values()
        model = replace(
            self.prepared.model, signature="", entry=feeds[0].into(self.prepared).model.entry
        )
        doubts.warn_about_subgraphs(model, "It stays in float.")
        return runs

    def _for_any_try(self, feed: Feed) -> tuple[Runs, Runs]:
        """The calibration samples' runs, and all runs. Totals cannot be split, so record in two."""
        for_ranges = statistics_for(*METHODS)
        if len(feed.dataset) < FEWEST_TO_HOLD_OUT:
            parts = [self._record(feed, for_ranges, "calibration")]
        else:
            calibration, held_out = divide(feed)
            parts = [
                self._record(calibration, (*for_ranges, *STATISTICS), "calibration"),
                self._record(held_out, for_ranges, "held-out"),
            ]
        whole = concatenate(parts)
        return parts[0], take_rows(whole, np.argsort(whole.samples))

    def _record(self, feed: Feed, statistics: tuple[str, ...], name: str = "") -> Runs:
        model, dataset = feed.into(self.prepared).model, feed.dataset
        planned = replace(plan(dataset, model, workers=self.where.workers), optional=statistics)
        if any(statistic_named(each).is_large for each in statistics):
            # Each chunk's result is large however few its samples. On disk, they need no memory.
            chunks = (self.where.workers or 1) * (_SAVED_CHUNKS_PER_WORKER if self.kept else 1)
            size = min(_LARGEST_CHUNK, math.ceil(len(dataset) / chunks))
            planned = replace(planned, chunk_size=max(size, planned.chunk_size))
        job = replace(planned.job, models=[self.prepared])
        # Preparing for another dtype can add tensors, and then needs a recording of its own.
        layout = token_of(
            *statistics,
            *(tensor.name for tensor in model.tensors),
            *map(str, entry_fingerprint(model).values()),
        )
        saved = self.kept.parts(f"{name}-{layout}") if self.kept else None
        return execute(job, self.where, self.progress, saved)

    def _as_the_users(self, runs: Runs) -> Runs:
        """Under the keys and digest of the user's file, since preparing can move operators."""
        columns = {tensor.name: column for column, tensor in enumerate(runs.tensors)}
        tensors = self.model.tensors
        if [t.key for t in tensors] != [t.key for t in runs.tensors]:
            names = prepared_names(self.model)
            tensors = tuple(tensor for tensor in tensors if names[tensor.key] in columns)
            runs = take_columns(runs, [columns[names[t.key]] for t in tensors], tensors)
        digests = origins_of(runs.samples, "", self.model.digest)["model_digest"]
        return replace(runs, tensors=tensors, origins={**runs.origins, "model_digest": digests})
