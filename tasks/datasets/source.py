"""What every kind of sample source provides."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from calispan.tasks.core.errors import file_errors
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec

DEFAULT_GROUP = "value"


class Sample(NamedTuple):
    """One tensor per input, and the file that they came from, if known."""

    tensors: list[NDArray[Any]]
    file: str = ""


class Source:
    """A frozen, picklable description of stored samples. It holds no open file."""

    label: str
    """How messages name it."""
    count: int
    inputs: tuple[InputSpec, ...]
    """The first sample's tensors as they are stored."""

    @property
    def raw(self) -> bool:
        """Whether tensors are bare bytes, which only a model can interpret."""
        return False

    @property
    def preprocessing(self) -> str:
        """What is done to the stored values, in words."""
        return ""

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        """Yield these samples, in native byte order. The indices rise."""
        raise NotImplementedError

    def paths(self) -> Iterator[Path]:
        """Every file or store that holds its data."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """A digest that changes when the data does."""
        raise NotImplementedError

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        """Ready to read, with inputs arranged for the model. `first` is a sample to look at."""
        return self

    def narrow(self, samples: Sequence[int]) -> Self:
        """A copy that can read just these samples, and is cheap to send to a worker."""
        return self


def fingerprint_files(paths: Iterable[Path | str], *details: object) -> str:
    """Knows files by path, size and time of change, which costs no reading."""
    digest = hashlib.sha256(repr(details).encode())
    for path in paths:
        with file_errors(path):
            status = os.stat(path)  # noqa: PTH116
        digest.update(repr((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
