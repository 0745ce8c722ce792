"""Write any dataset in ONE's calibration layout."""

from collections.abc import Iterator
from pathlib import Path

from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs, require_suffix
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import log
from calispan.tasks.datasets import DataLike, one_hdf5, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.source import Sample
from calispan.tasks.formats import hdf5

_TYPES_THAT_ONE_READS = {"float32", "int32", "int64", "bool"}


def write_dataset(
    data: DataLike,
    model: ModelLike | None,
    output: PathArg,
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> Dataset:
    """Write ONE's calibration HDF5, and open it. Raw data stays raw unless a model is given."""
    require_suffix(output, hdf5.SUFFIXES, "ONE's calibration data is an HDF5 file")
    model = None if model is None else load_model(model)
    dataset = open_dataset(data, model)
    target = checked_output(output, overwrite, job_inputs(dataset, model))
    raw = dataset.raw and not dataset.model_inputs
    odd = {spec.dtype.name for spec in dataset.inputs} - _TYPES_THAT_ONE_READS
    if odd and not raw:
        log.info(f"calispan reads {', '.join(sorted(odd))} samples, but ONE's own tools do not.")

    def samples() -> Iterator[Sample]:
        with show_progress(progress, "Writing", len(dataset)) as advance:
            for sample in dataset.source.read(dataset.samples) if raw else dataset.load():
                yield sample
                advance(1)

    def write(path: Path) -> None:
        one_hdf5.write(samples(), path, raw)

    publish_one(target, write)
    return open_dataset(output, model)
