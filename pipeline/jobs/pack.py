"""One input of a dataset as a lazy Dask array, and that array as a Zarr store."""

from pathlib import Path
from typing import Any

import dask.array
import numpy as np
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from calispan.pipeline.execution.chunks import chunk_arguments, default_chunk_size, split
from calispan.pipeline.execution.local import count_workers, run_locally
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs, require_suffix
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import ModelLike
from calispan.tasks.chunk.pack import pack_chunk, store_block
from calispan.tasks.core.errors import at_least
from calispan.tasks.core.pack import pack_axis
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.formats import zarr_io


def lazy_array(
    data: DataLike,
    model: ModelLike | None = None,
    *,
    input: int = 0,
    axis: int = 0,
    chunk_size: int | None = None,
) -> dask.array.Array:
    """Every sample of one input, packed on `axis`, with one task per chunk of samples."""
    at_least(1, chunk_size=chunk_size)
    dataset = open_dataset(data, model)
    first = dataset.read(dataset.samples[0], input)
    axis = pack_axis(axis, first.ndim)
    size = chunk_size or default_chunk_size(dataset, None, runs_model=False)
    name = f"pack-{tokenize(dataset.fingerprint(), dataset.inputs, input, axis, size)}"
    graph: dict[Key, Any] = {}
    parts = list(split(range(len(dataset)), size))
    for number, chunk in enumerate(chunk_arguments(dataset, parts, graph)):
        key: Key = (name, *(number if i == axis else 0 for i in range(first.ndim + 1)))
        graph[key] = Task(key, pack_chunk, chunk, input, axis, first.shape)
    chunks = [(length,) for length in first.shape]
    chunks.insert(axis, tuple(map(len, parts)))  # type: ignore[arg-type]
    meta = np.empty((0,) * len(chunks), first.dtype)
    return dask.array.Array(graph, name, tuple(chunks), meta=meta)


def write_array(
    data: DataLike,
    model: ModelLike | None,
    output: PathArg,
    *,
    input: int = 0,
    axis: int = 0,
    chunk_size: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dask.array.Array:
    """Store `lazy_array(...)` as the root array of a Zarr store, and return it."""
    import zarr

    require_suffix(output, (zarr_io.SUFFIX,), "a packed array is a Zarr store")
    dataset = open_dataset(data, model)
    target = checked_output(output, overwrite, job_inputs(dataset, None))
    array = lazy_array(dataset, input=input, axis=axis, chunk_size=chunk_size)

    def write(path: Path) -> None:
        # Stored chunks equal the tasks' blocks, so that no chunk has two writers.
        chunks = tuple(max(1, int(length)) for length in array.chunksize)
        stored = zarr.create_array(path, shape=array.shape, chunks=chunks, dtype=array.dtype)
        graph, keys = dict(array.dask), []
        for number, index in enumerate(np.ndindex(array.numblocks)):
            key, block = (f"store-{array.name}", number), TaskRef((array.name, *index))
            graph[key] = Task(key, store_block, stored, index, block, axis)
            keys.append(key)
        with show_progress(progress, "Packing", len(dataset)) as advance:
            run_locally(graph, keys, lambda _, n: advance(n), "threads", count_workers(None))

    publish_one(target, write)
    return array
