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
from calispan.tasks.storage.paths import as_path, is_remote, stamp, stamps_under

DEFAULT_GROUP = "value"
UNKNOWN_DATA = "unknown-"
"""Starts the fingerprint of data that a later job cannot be known to have too."""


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

    def shared_paths(self) -> Iterator[Path]:
        """Those that workers read."""
        return self.paths()

    def fingerprint(self) -> str:
        """A digest that changes when the data does."""
        raise NotImplementedError

    def stamp(self) -> str:
        """The same, for data that is in files. Whatever is in memory cannot change under a job."""
        return self.fingerprint() if any(self.paths()) else ""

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
            if is_remote(path):
                marks = stamp(as_path(path))
            else:
                status = os.stat(path)  # noqa: PTH116
                marks = [status.st_size, status.st_mtime_ns]
        digest.update(repr((str(path), *marks)).encode())
    return digest.hexdigest()


def fingerprint_folder(folder: Path, names: Iterable[str] | None, *details: object) -> str:
    """Of these files in a bucket's folder, or of all, from one listing."""
    with file_errors(folder):
        found = stamps_under(folder)
    marks = [
        (x, found.get(x) or stamp(folder / x)) for x in (sorted(found) if names is None else names)
    ]
    return hashlib.sha256(repr((str(folder), marks, details)).encode()).hexdigest()
