"""Write any dataset in ONE's calibration layout."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.drafts import open_draft, publish_draft
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.inputs import as_file
from calispan.pipeline.measuring.screening import without_bad_samples
from calispan.pipeline.publishing.outputs import Output, PathArg, job_inputs, require_suffix
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets import DataLike, one_hdf5, open_dataset
from calispan.tasks.datasets.dataset import Dataset, unchanged
from calispan.tasks.formats import hdf5
from calispan.tasks.frontends import ModelLike
from calispan.tasks.storage.paths import as_path, is_remote
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.storage.sharing import relative_names
from calispan.tasks.support.errors import file_errors, log
from calispan.tasks.support.python_terms import public
from calispan.tasks.work.pack import pack_samples, unpack_samples

_TYPES_THAT_ONE_READS = {"float32", "int32", "int64", "bool"}


@public
def write_dataset(
    data: DataLike,
    model: ModelLike | None,
    output: PathArg,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> Dataset:
    """Write ONE's calibration HDF5, and open it.

    An interrupted job resumes when it is given the same arguments again.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: A model to check the samples against. Without one, raw data stays raw.
        output: A name that ends in .h5 or .hdf5.
        overwrite: Replace an existing output.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
    """
    require_suffix(output, hdf5.SUFFIXES, "ONE's calibration data is an HDF5 file")
    data, model = (data, None) if model is None else as_file(data, model)
    dataset = open_dataset(data, model)
    dataset.check_scaling(output)
    target = Output(as_path(output), overwrite)
    target.check_place(job_inputs(dataset, model))
    raw = dataset.raw and not dataset.model_inputs
    odd = {spec.dtype.name for spec in dataset.inputs} - _TYPES_THAT_ONE_READS
    if odd and not raw:
        log.info(f"calispan reads {', '.join(sorted(odd))} samples, but ONE's own tools do not.")

    with ExitStack() as stack:
        where = stack.enter_context(open_scheduler(scheduler, workers))
        dataset = without_bad_samples(dataset, where, progress)
        fingerprint = {**dataset.fingerprint(lasting=True), "inputs": repr(dataset.inputs)}
        if draft := stack.enter_context(open_draft(target, fingerprint)):
            path = draft.place("output")
            if is_remote(path):  # HDF5 must seek as it writes.
                path = stack.enter_context(Scratch()).folder / "output"

            def write(parts: Iterable[Arrays]) -> None:
                # Workers decode and save the samples, since an HDF5 file can have only one writer.
                samples, home = unpack_samples(dataset.num_inputs, parts), target.target.parent
                with file_errors(output, "write"):
                    named = (x._replace(file=relative_names(x.file, home)) for x in samples)
                    one_hdf5.write(named, path, raw)

            size = default_chunk_size(dataset, where.workers, runs_model=False)
            job = Job("dataset", "Writing", dataset, size, partial(pack_samples, raw), None, write)
            with unchanged(dataset):
                execute(job, where, progress, draft.parts())
            publish_draft(draft, path)
    return open_dataset(output, model)
