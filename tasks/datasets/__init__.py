"""Sample sources, one module each, behind one Dataset value."""

from os import PathLike
from pathlib import Path

from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.one_hdf5 import open_one_hdf5
from calispan.tasks.runtimes import ModelLike, load_model

DataLike = Dataset | str | PathLike[str]


def open_dataset(
    data: DataLike, model: ModelLike | None = None, *, group: str = "value"
) -> Dataset:
    """Describe a dataset without loading it. With a model, samples are checked against it."""
    if not isinstance(data, Dataset):
        source = open_one_hdf5(Path(data), group)
        data = Dataset(source, range(source.count))
    return data if model is None else data.for_model(load_model(model))
