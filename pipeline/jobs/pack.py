"""One input of a dataset as a lazy Dask array, and that array as a Zarr store."""

from functools import partial
from typing import Any

import dask.array
import numpy as np
from dask.task_spec import Task
from dask.tokenize import tokenize
from dask.typing import Key

from calispan.pipeline.execution.chunks import chunk_arguments, default_chunk_size, split
from calispan.pipeline.execution.drafts import open_draft, publish_draft
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.local import Local, count_workers
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.screening import without_bad_samples
from calispan.pipeline.publishing.outputs import (
    Output,
    PathArg,
    job_inputs,
    require_suffix,
)
from calispan.tasks.core.pack import pack_axis
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import unchanged
from calispan.tasks.formats import packed_array, zarr_io
from calispan.tasks.frontends import ModelLike
from calispan.tasks.storage.paths import as_path, delete, is_file
from calispan.tasks.support.errors import at_least, file_errors
from calispan.tasks.support.python_terms import public
from calispan.tasks.work.pack import pack_chunk, store_chunk

# Tasks are stored chunks, so their size must not depend on the machine or the cluster.
_NOMINAL_WORKERS = 4


@public
def lazy_array(
    data: DataLike,
    model: ModelLike | None = None,
    *,
    input: int = 0,
    axis: int = 0,
    chunk_size: int | None = None,
) -> dask.array.Array:
    """Every sample of one input as a Dask array, with one task per chunk of samples.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: A model that gives raw data its type and shape, and images their size.
        input: Which of each sample's tensors to take.
        axis: Where the samples' axis goes.
        chunk_size: Samples per task. By default it follows their size.
    """
    at_least(1, chunk_size=chunk_size)
    dataset = without_bad_samples(open_dataset(data, model), Local(None, count_workers(None)))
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


@public
def write_array(
    data: DataLike,
    model: ModelLike | None,
    output: PathArg,
    *,
    input: int = 0,
    axis: int = 0,
    chunk_size: int | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> dask.array.Array:
    """Store `lazy_array(...)` as the root array of a Zarr store, and return it.

    An interrupted job resumes when it is given the same arguments again.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: A model that gives raw data its type and shape, and images their size.
        output: A name that ends in .zarr.
        input: Which of each sample's tensors to take.
        axis: Where the samples' axis goes.
        chunk_size: Samples per task. By default it follows their size.
        overwrite: Replace an existing output.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
    """
    require_suffix(output, (zarr_io.SUFFIX,), "a packed array is a Zarr store")
    at_least(1, chunk_size=chunk_size)
    dataset, target = open_dataset(data, model), Output(as_path(output), overwrite)
    dataset.check_scaling(output)
    target.check_place(job_inputs(dataset, None))
    dataset = without_bad_samples(dataset, Local(None, count_workers(workers)), progress)
    size = chunk_size or default_chunk_size(dataset, _NOMINAL_WORKERS, runs_model=False)
    array = lazy_array(dataset, input=input, axis=axis, chunk_size=size)
    axis %= array.ndim
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    fingerprint = {"array": array.name, "data": dataset.source.lasting_fingerprint()}
    with open_scheduler(scheduler, workers) as where, open_draft(target, fingerprint) as draft:
        if draft:
            path, parts = draft.place("output"), draft.parts()
            with file_errors(output, "write"):
                if not is_file(path / "zarr.json"):
                    delete(parts.folder)
                    packed_array.create(path, array.shape, array.dtype, axis, size)
            work = partial(store_chunk, path, str(output), input, axis, shape)
            job = Job("pack", "Packing", dataset, size, work, merge=None, finish=list)
            with unchanged(dataset):
                execute(job, where, progress, parts)
            packed_array.tidy(path)
            publish_draft(draft, path)
    return array
