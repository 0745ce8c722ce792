"""Cut a dataset into chunks, and make each one a task's argument."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from calispan.pipeline.execution.local import count_workers
from calispan.tasks.datasets.arrays import ArraySource, take
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.one_hdf5 import OneHdf5Source
from calispan.tasks.datasets.python_data import IndexedSource

# Enough chunks that workers finish together, and small enough that losing one costs little.
_CHUNKS_PER_WORKER, _CHUNKS_PER_WORKER_WITH_TOTALS = 16, 4
_MAX_CHUNK_BYTES = 64 * 2**20
_TIMES_IF_STREAMED = 4  # Such a chunk is never in memory at once, and fewer tasks cost less.
_MAX_SAMPLES_WITH_MODEL, _MAX_SAMPLES_WITHOUT = 256, 4096
_PROCESSES_FROM_SAMPLES = 10_000  # Where they repay their start-up.
_SMALL_SAMPLE_BYTES = 64 * 1024


def default_chunk_size(
    dataset: Dataset, workers: int | None, runs_model: bool, totals: bool = False
) -> int:
    """With `totals`, such as histograms, each chunk has a large result to save and to merge."""
    each = _CHUNKS_PER_WORKER_WITH_TOTALS if totals else _CHUNKS_PER_WORKER
    balanced = math.ceil(len(dataset) / (count_workers(workers) * each))
    most = _MAX_SAMPLES_WITH_MODEL if runs_model else _MAX_SAMPLES_WITHOUT
    fitting = _MAX_CHUNK_BYTES // (1 + dataset.sample_bytes)
    if isinstance(dataset.source, OneHdf5Source) and runs_model:
        fitting *= _TIMES_IF_STREAMED
    # A chunk must run all of its first stream's samples that come before it.
    return max(1, min(balanced, most, fitting), dataset.stream_length * runs_model)


def threads_would_queue(dataset: Dataset) -> bool:
    """Whether there are many samples, and much of their time goes under the GIL or h5py's lock."""
    # The user's own objects may not pickle, or may be large.
    if len(dataset) < _PROCESSES_FROM_SAMPLES or isinstance(dataset.source, IndexedSource):
        return False
    if dataset.model_inputs:
        return dataset.sample_bytes < _SMALL_SAMPLE_BYTES
    return isinstance(dataset.source, OneHdf5Source)


def split(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def chunk_arguments(
    rows: Dataset | Sequence[Any], chunks: Sequence[range], graph: dict[Key, Any]
) -> list[Any]:
    """For each chunk, what gives a task its rows. A Dask array's tasks join `graph`."""
    if isinstance(rows, Dataset):
        return _datasets(rows, chunks, graph)
    return [rows[chunk.start : chunk.stop] for chunk in chunks]


def _datasets(dataset: Dataset, chunks: Sequence[range], graph: dict[Key, Any]) -> list[Any]:
    source = dataset.source
    samples = [dataset.samples[rows.start : rows.stop] for rows in chunks]
    if not isinstance(source, ArraySource) or not source.is_lazy or dataset.stream:
        return [dataset.chunk(part) for part in samples]

    from dask.array import asarray

    edges = sorted({0, len(dataset), *(e for rows in chunks for e in (rows.start, rows.stop))})
    lengths = tuple(stop - start for start, stop in pairwise(edges))
    block_at = {edge: block for block, edge in enumerate(edges)}
    arrays = [
        take(asarray(array), dataset.samples).rechunk((lengths, *[-1] * (array.ndim - 1)))
        for array in source.arrays.values()
    ]
    for array in arrays:
        graph.update(array.__dask_graph__())
    hollow = replace(dataset, source=source.holding((), [None] * len(arrays)))
    arguments = []
    for rows, part in zip(chunks, samples, strict=True):
        blocks = [TaskRef((a.name, block_at[rows.start], *[0] * (a.ndim - 1))) for a in arrays]
        arguments.append(Task(None, _filled, replace(hollow, samples=part), List(*blocks)))
    return arguments


def _filled(hollow: Dataset, blocks: Sequence[Any]) -> Dataset:
    assert isinstance(hollow.source, ArraySource)
    return replace(hollow, source=hollow.source.holding(hollow.samples, blocks))
