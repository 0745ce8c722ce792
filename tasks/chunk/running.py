"""Run a model on a sample, inside a task."""

from collections.abc import Iterator
from contextlib import contextmanager

from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.model import Model
from calispan.tasks.datasets.dataset import Dataset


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
