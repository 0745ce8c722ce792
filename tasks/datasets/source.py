"""What every kind of sample source provides."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from calispan.tasks.errors import file_errors
from calispan.tasks.tensors import InputSpec


class Sample(NamedTuple):
    """One tensor per input, and the file that they came from, if known."""

    tensors: list[NDArray[Any]]
    file: str = ""


class Source(Protocol):
    """A frozen, picklable description of stored samples. It holds no open file."""

    @property
    def label(self) -> str:
        """How messages name it."""

    @property
    def count(self) -> int: ...

    @property
    def inputs(self) -> tuple[InputSpec, ...]:
        """The first sample's tensors as they are stored."""

    @property
    def raw(self) -> bool:
        """Whether tensors are bare bytes, which only a model can interpret."""

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        """Yield these samples, in native byte order. The indices ascend."""

    def paths(self) -> Iterator[Path]:
        """Every file or store that holds its data."""

    def fingerprint(self) -> str:
        """A digest that changes when the data does."""


def fingerprint_files(paths: Iterable[Path], *details: object) -> str:
    """Knows files by path, size and time of change, which costs no reading."""
    digest = hashlib.sha256(repr(details).encode())
    for path in paths:
        with file_errors(path):
            status = path.stat()
        digest.update(repr((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
