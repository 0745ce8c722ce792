"""Run a model on a sample."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.inference.viewer import Viewer
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, one_line

_MOST_TRIED = 256


@contextmanager
def running(
    model: Model, dataset: Dataset, sample: int, blame_sample: bool = True
) -> Iterator[None]:
    """Name the sample when the runtime fails on it. It is not to blame if another model ran it."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        failure = f"{model.label} failed on sample {sample}: {one_line(error)}"
        if blame_sample:
            failure = f"{dataset.source.label}: {failure} Check that sample's shapes and values."
        raise CalispanError(failure) from error


def sample_tensors(
    loaded: ModelFiles, dataset: Dataset, names: Collection[str]
) -> dict[str, NDArray[Any]]:
    """The values of these float tensors, from the first sample that reaches each."""
    model = loaded.model
    elsewhere = {each.number for each in model.subgraphs if model.entry not in each.entries}
    columns = {
        tensor.name: column
        for column, tensor in enumerate(model.tensors)
        if tensor.name in names and tensor.key.subgraph not in elsewhere
    }
    if not columns:
        return {}
    viewer, found = Viewer(loaded, columns.values()), dict[str, NDArray[Any]]()
    for index, sample in _one_by_one(dataset):
        with running(model, dataset, index):
            viewer.run(sample.tensors)
        new = (x for x in columns if x not in found and viewer.saw(columns[x]))
        found |= {name: viewer.tensor(columns[name]).copy() for name in new}
        if len(found) == len(columns):
            break
    return found


def _one_by_one(dataset: Dataset) -> Iterator[tuple[int, Any]]:
    """The first sample nearly always does. For a rare branch, some of the others are tried."""
    for index in dataset.samples[:: -(-len(dataset) // _MOST_TRIED)]:
        yield from ((index, sample) for sample in dataset.chunk([index]).load())


def sample_outputs(loaded: ModelFiles, dataset: Dataset) -> list[list[NDArray[Any]]]:
    """Each sample's outputs. Give only a few samples, since all are held at once."""
    viewer, found = Viewer(loaded, ()), []
    for index, sample in zip(dataset.samples, dataset.load(), strict=True):
        with running(loaded.model, dataset, index):
            viewer.run(sample.tensors)
        found.append(list(map(as_array, viewer.outputs())))
    return found


def as_array(output: Any) -> NDArray[Any]:
    """A sequence of tensors is joined into one, and one of dictionaries gives a row for each."""
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, dict):
        output = [output]
    if output and isinstance(output[0], dict):
        return np.array([[row[key] for key in sorted(row)] for row in output])
    return np.concatenate([np.ravel(each) for each in output]) if output else np.zeros(0)
