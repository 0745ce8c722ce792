"""The task that records one chunk: load, pack, run the model, reduce."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from calispan.tasks.chunk.probe import Observer
from calispan.tasks.chunk.stopping import check_not_stopped
from calispan.tasks.chunk.workbench import worker_counter, worker_observer
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.minmax import Extremes, exact_extremes, quick_extremes, untrusted
from calispan.tasks.core.model import Model
from calispan.tasks.core.runs import EXTREMES, TABLES, Runs, blank_runs
from calispan.tasks.core.tensors import input_tensor
from calispan.tasks.datasets.dataset import Batch, Dataset

if TYPE_CHECKING:
    from calispan.tasks.statistics.counting import Counter


def unrecorded(dataset: Dataset, model: Model | None) -> Runs:
    """The blank table that recording this dataset fills."""
    label = dataset.source.label
    if model:
        return blank_runs(model.tensors, dataset.samples, label, model.digest)
    tensors = [input_tensor(i, s) for i, s in enumerate(dataset.inputs) if s.dtype.kind == "f"]
    return blank_runs(tensors, dataset.samples, label)


def record_chunk(
    chunk: Dataset, model: Model | None, content: bytes | None = None, histograms: bool = False
) -> Runs:
    runs = unrecorded(chunk, model)
    observer = worker_observer(model, content, expose_all=histograms) if model else None
    counter = worker_counter(len(runs.tensors)) if histograms else None
    start = 0
    for batch in chunk.batches():
        check_not_stopped()
        runs.arrays["file"][start : start + len(batch.files)] = batch.files
        if observer:
            _record_model(runs, start, batch, chunk, observer, counter)
        else:
            _record_data(runs, start, batch, counter)
        start += len(batch.files)
    for name in EXTREMES:
        # Turns -0.0 into 0.0: which of the two a reduction returns depends on its order.
        np.add(runs.arrays[name], 0, out=runs.arrays[name])
    return replace(runs, histograms=counter.drain() if counter else None)


def _record_model(
    runs: Runs,
    start: int,
    batch: Batch,
    chunk: Dataset,
    observer: Observer,
    counter: "Counter | None",
) -> None:
    minima, maxima = runs.minima, runs.maxima
    for offset in range(len(batch.files)):
        check_not_stopped()
        row = start + offset
        with running(observer.model, chunk, chunk.samples[row]):
            plain, corrections = observer.observe([block[offset, ...] for block in batch.blocks])
        minima[row], maxima[row] = plain[0], plain[1]
        for column, extremes in corrections.items():
            _correct(runs, row, column, extremes)
        if counter:
            for column in range(len(runs.tensors)):
                counter.add(column, observer.tensor(column))


def _record_data(runs: Runs, start: int, batch: Batch, counter: "Counter | None") -> None:
    rows = slice(start, start + len(batch.files))
    for column, tensor in enumerate(runs.tensors):
        block = batch.blocks[tensor.key.position]
        plain = quick_extremes(block)
        runs.minima[rows, column], runs.maxima[rows, column] = plain
        for offset in untrusted(plain):
            _correct(runs, start + offset, column, exact_extremes(block[offset, ...]))
        if counter:
            counter.add(column, block)


def _correct(runs: Runs, row: int, column: int, extremes: Extremes) -> None:
    for name, value in zip(TABLES, extremes, strict=True):
        runs.arrays[name][row, column] = value


@contextmanager
def running(model: Model, dataset: Dataset, sample: int) -> Iterator[None]:
    """Name the sample when the runtime fails on it."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise CalispanError(
            f"{dataset.source.label}: {model.label} failed on sample {sample}: "
            f"{' '.join(str(error).split())} Check that sample's shapes and values."
        ) from error
