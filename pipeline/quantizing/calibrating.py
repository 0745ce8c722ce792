"""The recording stage of `quantize`, and how it divides the samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import entry_fingerprint, token_of
from calispan.pipeline.execution.kept import finish_kept
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.execution.work_store import WorkStore
from calispan.pipeline.measuring.caveats import Caveats, warn_about_model
from calispan.pipeline.measuring.plan import plan
from calispan.pipeline.quantizing.feeds import Feed
from calispan.pipeline.quantizing.request import prepared_names
from calispan.tasks.core.runs import Runs, concatenate, origins_of, take_columns, take_rows
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.labels import ColumnLabels
from calispan.tasks.diagnostics.suspects import Suspects, find_suspects
from calispan.tasks.graph import Graph
from calispan.tasks.methods import METHODS, statistics_for
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.search.repair import HELD_OUT_SHARE
from calispan.tasks.statistics import ALWAYS, statistic_named
from calispan.tasks.steps import statistics_for_steps

_SAVED_CHUNKS_PER_WORKER, _LARGEST_CHUNK = 4, 256
_FEWEST_HELD_OUT, _MOST_SCORED, _MOST_SCORED_STREAMS = 8, 256, 8
FEWEST_TO_HOLD_OUT = HELD_OUT_SHARE * _FEWEST_HELD_OUT


def divide(feed: Feed, count: int = 0) -> tuple[Feed, Feed]:
    """The samples to calibrate with, and the held-out ones."""
    order, count = (
        _in_turn(feed.dataset),
        count or min(len(feed.dataset) // HELD_OUT_SHARE, _MOST_SCORED),
    )
    return feed.only(order[count:]), feed.only(order[:count])


def some_to_score(feed: Feed, count: int = _MOST_SCORED) -> Feed:
    return feed.only(_in_turn(feed.dataset)[:count])


def _in_turn(dataset: Dataset) -> list[int]:
    """At random, since data is often sorted by class."""
    samples, random = np.asarray(dataset.samples), np.random.default_rng(0)
    if dataset.stream:
        groups = dataset.streams_of(samples)
        if not np.ptp(groups):  # Neighbours are too alike, so the end stands for later data.
            return list(reversed(dataset.samples))
        # Scoring runs all of a stream, so the first samples come from only a few.
        together = min(_MOST_SCORED_STREAMS, max(1, len(set(groups)) // HELD_OUT_SHARE))
    elif isinstance(dataset.labels, ColumnLabels) and dataset.labels.pairs:
        # A ranking needs all of a query's rows.
        groups, together = dataset.labels.queries(dataset.source.items_of(dataset.samples)), 1
    else:
        return list(random.permutation(samples).tolist())
    _, groups = np.unique(groups, return_inverse=True)
    turns = random.permutation(groups.max() + 1)[groups] // together
    return list(samples[np.lexsort((random.random(len(samples)), turns))].tolist())


class Recorded(NamedTuple):
    runs: Runs
    """Of the samples that calibrate."""
    suspects: list[Suspects]
    """For each feed."""


@dataclass(frozen=True)
class Calibrator:
    model: Model
    """The user's own file."""
    unsimplified: ModelFiles
    prepared: ModelFiles
    graph: Graph
    where: Scheduler
    progress: bool
    kept: WorkStore | None

    def record(
        self, feeds: Sequence[Feed], statistics: tuple[str, ...], hold_out: bool
    ) -> Recorded:
        """At least these statistics, of all but the held-out samples."""
        warn_about_model(feeds[0].dataset, self.prepared.model)
        if self.kept:
            pairs = list(map(self._for_any_try, feeds))
            stored = [whole for _, whole in pairs]
            if self.prepared is not self.unsimplified:  # Other jobs need the user's own tensors.
                plain, wanted = replace(self, prepared=self.unsimplified), statistics_for(*METHODS)
                stored = [plain._record(feed, wanted, "unsimplified") for feed in feeds]
            finish_kept(self.kept, self._as_the_users(concatenate(stored)))
        else:
            pairs = [self._for_this_try(feed, statistics, hold_out) for feed in feeds]
        parts, suspects = [], []
        for feed, (part, whole) in zip(feeds, pairs, strict=True):
            suspects.append(find_suspects(whole, self.graph))
            parts.append(part if hold_out else whole)
            # By chance they may all be held out, and then no range would cover them.
            if wide := np.setdiff1d(suspects[-1].wide, parts[-1].samples).tolist():
                own = tuple(name for name in part.statistics if name not in ALWAYS)
                parts.append(self._record(feed.only(wide), own, f"outliers-{token_of(*wide)}"))
        runs = concatenate(parts)
        caveats = Caveats([runs])
        caveats.warn_about_values()
        model = replace(
            self.prepared.model, signature="", entry=feeds[0].into(self.prepared).model.entry
        )
        caveats.warn_about_subgraphs(model, "It stays in float.")
        return Recorded(runs, suspects)

    def _for_this_try(
        self, feed: Feed, statistics: tuple[str, ...], hold_out: bool
    ) -> tuple[Runs, Runs]:
        if not hold_out:
            return (runs := self._record(feed, statistics)), runs
        calibration, held_out = divide(feed)
        return _and_all([self._record(calibration, statistics), self._record(held_out, ())])

    def _for_any_try(self, feed: Feed) -> tuple[Runs, Runs]:
        """The calibration samples' runs, and all runs. Totals cannot be split, so record in two."""
        for_ranges = statistics_for(*METHODS)
        if len(feed.dataset) < FEWEST_TO_HOLD_OUT:
            parts = [self._record(feed, for_ranges, "calibration")]
        else:
            calibration, held_out = divide(feed)
            parts = [
                self._record(calibration, (*for_ranges, *statistics_for_steps()), "calibration"),
                self._record(held_out, for_ranges, "held-out"),
            ]
        return _and_all(parts)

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


def _and_all(parts: Sequence[Runs]) -> tuple[Runs, Runs]:
    whole = concatenate(parts)
    return parts[0], take_rows(whole, np.argsort(whole.samples))
