"""Run a model on a sample."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.core.errors import CalispanError, one_line
from calispan.tasks.core.model import Loaded, Model
from calispan.tasks.datasets.dataset import Dataset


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
    loaded: Loaded, dataset: Dataset, names: Collection[str]
) -> dict[str, NDArray[Any]]:
    """The first sample's values in these float tensors."""
    columns = {t.name: column for column, t in enumerate(loaded.model.tensors) if t.name in names}
    if not columns:
        return {}
    (sample,) = dataset.chunk(dataset.samples[:1]).load()
    session = open_session(loaded, Probes(frozenset(columns.values())))
    with running(loaded.model, dataset, dataset.samples[0]):
        session.run(sample.tensors)
    return {name: session.tensor(column).copy() for name, column in columns.items()}


def sample_outputs(loaded: Loaded, dataset: Dataset) -> list[list[NDArray[Any]]]:
    """Each sample's outputs. Give only a few samples, since all are held at once."""
    session, found = open_session(loaded, Probes()), []
    for index, sample in zip(dataset.samples, dataset.load(), strict=True):
        with running(loaded.model, dataset, index):
            session.run(sample.tensors)
        found.append([x for x in session.outputs() if isinstance(x, np.ndarray)])
    return found
