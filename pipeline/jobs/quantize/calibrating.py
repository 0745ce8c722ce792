"""The recording stage of `quantize`, and how it divides the samples."""

import math
from dataclasses import dataclass, replace

import numpy as np

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import token_of
from calispan.pipeline.execution.kept import Kept
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.jobs.caveats import warn_about_model, warn_about_values
from calispan.pipeline.jobs.plan import plan
from calispan.pipeline.jobs.quantize.tuner import STATISTICS
from calispan.tasks.core.model import Loaded, Model
from calispan.tasks.core.runs import Runs, concatenate, origins_of, take_columns, take_rows
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.methods import METHODS, statistics_for
from calispan.tasks.statistics import statistic_named

_SAVED_CHUNKS_PER_WORKER, _LARGEST_CHUNK = 4, 256
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_SCORED = 4, 8, 256
FEWEST_TO_HOLD_OUT = _HELD_OUT_SHARE * _FEWEST_HELD_OUT


def divide(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """The samples to calibrate with, and the held-out ones."""
    shuffled, count = _shuffled(dataset), min(len(dataset) // _HELD_OUT_SHARE, _MOST_SCORED)
    return _only(dataset, shuffled[count:]), _only(dataset, shuffled[:count])


def some_to_score(dataset: Dataset) -> Dataset:
    """For when none are held out."""
    return _only(dataset, _shuffled(dataset)[:_MOST_SCORED])


def _shuffled(dataset: Dataset) -> list[int]:
    """At random, since data is often sorted by class."""
    return list(np.random.default_rng(0).permutation(np.asarray(dataset.samples)).tolist())


def _only(dataset: Dataset, samples: list[int]) -> Dataset:
    return replace(dataset, samples=tuple(sorted(samples)))


@dataclass(frozen=True)
class Calibrator:
    model: Model
    """The user's own file."""
    prepared: Loaded
    where: Scheduler
    progress: bool
    kept: Kept | None

    def record(self, dataset: Dataset, statistics: tuple[str, ...], hold_out: bool) -> Runs:
        """At least these statistics, of all but the held-out samples."""
        warn_about_model(dataset, self.prepared.model)
        if self.kept:
            runs = self._keep(self.kept, dataset, hold_out)
        else:
            runs = self._record(divide(dataset)[0] if hold_out else dataset, statistics)
        warn_about_values(runs)
        return runs

    def _keep(self, kept: Kept, dataset: Dataset, hold_out: bool) -> Runs:
        """Record all that any later try could need. Totals cannot be split, so record in two."""
        for_ranges = statistics_for(*METHODS)
        if len(dataset) < FEWEST_TO_HOLD_OUT:
            parts = [self._record(dataset, for_ranges, "calibration")]
        else:
            calibration, held_out = divide(dataset)
            parts = [
                self._record(calibration, (*for_ranges, *STATISTICS), "calibration"),
                self._record(held_out, for_ranges, "held-out"),
            ]
        whole = concatenate(parts)
        whole = take_rows(whole, np.argsort(whole.samples))
        kept.finish(self._as_the_users(whole))
        return parts[0] if hold_out else whole

    def _record(self, dataset: Dataset, statistics: tuple[str, ...], name: str = "") -> Runs:
        model = self.prepared.model
        planned = replace(plan(dataset, model, workers=self.where.workers), optional=statistics)
        if any(statistic_named(each).is_large for each in statistics):
            # Each chunk's result is large however few its samples. On disk, they need no memory.
            chunks = (self.where.workers or 1) * (_SAVED_CHUNKS_PER_WORKER if self.kept else 1)
            size = min(_LARGEST_CHUNK, math.ceil(len(dataset) / chunks))
            planned = replace(planned, chunk_size=max(size, planned.chunk_size))
        job = replace(planned.job, models=[self.prepared])
        # Preparing for another dtype can add tensors, and then needs a recording of its own.
        layout = token_of(*(tensor.name for tensor in model.tensors))
        saved = self.kept.parts(f"{name}-{layout}") if self.kept else None
        return execute(job, self.where, self.progress, saved)

    def _as_the_users(self, runs: Runs) -> Runs:
        """Under the keys and digest of the user's file, since preparing can move operators."""
        columns = {tensor.name: column for column, tensor in enumerate(runs.tensors)}
        tensors = self.model.tensors
        if [t.key for t in tensors] != [t.key for t in runs.tensors]:
            tensors = tuple(tensor for tensor in tensors if tensor.name in columns)
            runs = take_columns(runs, [columns[tensor.name] for tensor in tensors], tensors)
        digests = origins_of(runs.samples, "", self.model.digest)["model_digest"]
        return replace(runs, tensors=tensors, origins={**runs.origins, "model_digest": digests})
