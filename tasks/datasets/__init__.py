"""Sample sources, one module each, behind one Dataset value."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike

from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.selection import Indices, select
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.detect import open_source
from calispan.tasks.datasets.files import FileSource
from calispan.tasks.datasets.images import Preprocessing
from calispan.tasks.datasets.source import DEFAULT_GROUP

DataLike = Dataset | str | PathLike[str] | ArrayLike | Mapping[str, Any]


def open_dataset(
    data: DataLike,
    model: ModelLike | None = None,
    *,
    group: str = DEFAULT_GROUP,
    limit: int | None = None,
    exclude: Indices = (),
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """Describe a dataset without loading it.

    Args:
        data: A file or folder of samples; a NumPy or Dask array with samples along its first
            axis; a tuple or dictionary with one such array per input; or a Dataset.
        model: A model to check the samples against. It also gives raw data its type and shape.
        group: The group or array that holds the samples.
        limit: Keep only this many samples, from the start.
        exclude: Then drop these, by their original index, such as [3, 17] or "40-45".
        preprocessing: How images become tensors.
    """
    loaded = None if model is None else load_model(model)
    if loaded:
        loaded.check_calibratable()
    if isinstance(data, Dataset):
        if preprocessing or group != DEFAULT_GROUP:
            raise CalispanError("Give group and preprocessing when the dataset is first opened.")
        source = data.source
        samples = select(data.samples, limit, exclude, source.count, source.label)
        dataset = replace(data, samples=samples)
        return dataset.for_model(loaded) if loaded else dataset

    source = open_source(data, group, preprocessing)
    if preprocessing and not source.preprocessing:
        raise CalispanError(
            f"{source.label}: is not made of images, so --resize, --mean, --std, --channels and "
            "--layout would do nothing. Leave them out."
        )
    if not isinstance(source, FileSource):  # Files wait for the choice: the first may be excluded.
        source = source.for_model(loaded)
    samples = select(range(source.count), limit, exclude, source.count, source.label)
    return Dataset(source, samples).for_model(loaded)
