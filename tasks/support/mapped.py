"""Mapped: an array that stays in a file. It is small to send, and takes no memory of its own."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.support.errors import file_errors

LARGE_BYTES = 2**16
"""A smaller array is not worth a file."""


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
