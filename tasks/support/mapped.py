"""Mapped: an array that stays in a file. It is small to send, and takes no memory of its own."""

import mmap
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.support.errors import file_errors

LARGE_BYTES = 2**16
"""A smaller array is not worth a file."""
_HUGE_BYTES = 2**27
_maps: WeakValueDictionary[object, mmap.mmap] = WeakValueDictionary()


def mapped_file(path: Path) -> memoryview:
    """Each map keeps a descriptor open, so the thousands of tensors in one file share one."""
    status = path.stat()
    key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    if (found := _maps.get(key)) is None:
        with path.open("rb") as file:
            found = _maps[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return memoryview(found)


def room_for(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """An empty array. A huge one lies in a file that has no name."""
    if np.prod(shape) * np.dtype(dtype).itemsize < _HUGE_BYTES:
        return np.empty(shape, dtype)
    with file_errors(tempfile.gettempdir(), "write"), tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


@dataclass(frozen=True)
class Mapped:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0

    @classmethod
    def saved(cls, values: NDArray[Any], folder: Path, suffix: str = ".data") -> "Mapped":
        file = folder / f"{uuid.uuid4().hex}{suffix}"
        with file_errors(folder, "write"), file.open("wb") as stream:
            stream.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        return cls(file, values.dtype.name, values.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.offset, self.shape), dtype)
