"""What every kind of sample source provides."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.storage import bucket
from calispan.tasks.storage.paths import as_path, is_remote, stamp
from calispan.tasks.support.errors import BadSampleError, file_errors

DEFAULT_GROUP = "value"
SPARSE_REMEDY = "Write the data again or, if it is sparse on purpose, add --sparse."
UNKNOWN_DATA = "unknown-"
"""Starts the fingerprint of data that a later job cannot be known to have too."""
BY_CONTENT, WEAK_DATA = "content-", re.compile("[0-9a-f]{64}")
"""Starts a fingerprint that replaces a weaker kind. Those in older stores are a bare digest."""
_FILES_TO_READ, _BYTES_TO_READ = 8, 2**16

Shapes = Sequence[tuple[int, ...]]


class Sample(NamedTuple):
    """One tensor per input, and the file that they came from, if known."""

    tensors: list[NDArray[Any]]
    file: str = ""
    starts: bool = False
    """Whether it is the first of a stream."""


class Source:
    """A frozen, picklable description of stored samples. It holds no open file."""

    label: str
    """How messages name it."""
    count: int
    inputs: tuple[InputSpec, ...]
    """The first sample's tensors as they are stored."""

    @property
    def names(self) -> Collection[str]:
        """What a sample's tensors are called, whether or not a model takes them."""
        return ()

    @property
    def extras(self) -> tuple[InputSpec, ...]:
        """The first sample's tensors that are no input, such as its label."""
        return ()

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

    @property
    def stream_starts(self) -> Sequence[int]:
        """The first sample of each file or item that holds several. If none does, just 0."""
        return (0,)

    def items_of(self, samples: Sequence[int]) -> Sequence[int]:
        """The file or the row that each sample comes from."""
        return samples

    @property
    def sizes_to_see(self) -> int:
        """How many samples' `shapes` are cheap to know."""
        return 1

    def shapes(self, count: int) -> list[Shapes]:
        """Those of the first samples' tensors. Any that cannot be read has none."""
        found: list[Shapes] = []
        while len(found) < count:
            try:
                for sample in self.read(range(len(found), count)):
                    found.append([tensor.shape for tensor in sample.tensors])
            except BadSampleError:
                found.append([])
        return found

    def read_extra(self, name: str, samples: Sequence[int]) -> Iterator[NDArray[Any]]:
        """Yield one of the `extras` of these samples."""
        raise NotImplementedError

    def check_complete(self, samples: Sequence[int]) -> None:
        """Refuse now, where that is cheap, the samples that were never stored."""

    def paths(self) -> Iterator[Path]:
        """Every file or store that holds its data."""
        raise NotImplementedError

    def shared_paths(self) -> Iterator[Path]:
        """Those that workers read."""
        return self.paths()

    def fingerprint(self) -> str:
        """A digest that changes when the data does."""
        raise NotImplementedError

    def lasting_fingerprint(self) -> str:
        """The same, where a later job will rely on it. This may read all of the data."""
        return self.fingerprint()

    def stamp(self) -> str:
        """Changes if its files are written to. What is in memory cannot change under a job."""
        return stamp_files(self.paths())

    def fed(self, model: Model) -> Collection[str]:
        """The optional inputs that it has values for: by name or, if it has no names, all."""
        optional = [spec.name for spec in model.optional_inputs]
        if optional and (names := self.names) and not all(map(str.isdigit, names)):
            return [name for name in optional if name in names]
        whole = optional and len(self.names or self.shapes(1)[0]) == len(model.inputs) + len(
            optional
        )
        return optional if whole else ()

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        """Ready to read, with inputs arranged for the model. `first` is a sample to look at."""
        return self

    def narrow(self, samples: Sequence[int]) -> Self:
        """A copy that can read just these samples, and is cheap to send to a worker."""
        return self


def fingerprint_files(paths: Iterable[Path | str], *details: object) -> str:
    """Changes whenever the files' content does, without reading it all.

    A bucket gives a digest of each object. On a disk, a program can keep a file's size and its time
    of writing, but not its time of change. For file systems that lack the last, some bytes count.
    """
    paths, digest = list(paths), hashlib.sha256(repr(details).encode())
    remote = any(map(is_remote, paths[:1]))
    for path in paths:
        digest.update(repr((str(path), *_marks(path, "st_mtime_ns", "st_ctime_ns"))).encode())
    for path in () if remote else paths[:: 1 + len(paths) // _FILES_TO_READ]:
        with file_errors(path), Path(path).open("rb") as file:
            for share in (0, 0.5, 1):
                file.seek(int(share * max(0, file.seek(0, os.SEEK_END) - _BYTES_TO_READ)))
                digest.update(file.read(_BYTES_TO_READ))
    return digest.hexdigest() if remote else BY_CONTENT + digest.hexdigest()


def stamp_files(paths: Iterable[Path | str]) -> str:
    """Without the time of change, which a backup's hard link or a `chmod` moves too."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(repr(_marks(path, "st_mtime_ns")).encode())
    return digest.hexdigest()


def fingerprint_folder(folder: Path, names: Iterable[str] | None, *details: object) -> str:
    """Of these files in a bucket's folder, or of all."""
    with file_errors(folder):
        if names is None:
            marks = sorted(bucket.stamps_under(folder).items())
        else:
            marks = list(zip(names := list(names), bucket.stamps_of(folder, names), strict=True))
    return hashlib.sha256(repr((str(folder), marks, details)).encode()).hexdigest()


def _marks(path: Path | str, *times: str) -> list[Any]:
    with file_errors(path):
        if is_remote(path):
            return stamp(as_path(path))
        status = os.stat(path)  # noqa: PTH116
        return [status.st_size, *(getattr(status, name) for name in times)]
