"""Handles on stacked arrays, wherever they are kept. Opening one gives something to slice."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, file_errors
from calispan.tasks.formats.hdf5 import read_hdf5
from calispan.tasks.formats.zarr_io import zarr_errors

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends in the lengths of the name and extra fields.


@dataclass(frozen=True)
class StoredArray:
    path: Path
    kind: str
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @contextmanager
    def open(self) -> Iterator[Any]:
        if self.kind == "hdf5":
            with read_hdf5(self.path) as file:
                yield file[self.member]
        elif self.kind == "zarr":
            import zarr

            with zarr_errors(self.path):
                yield zarr.open_array(self.path, path=self.member, mode="r")
        elif self.kind == "npz":
            with _numpy_errors(self.path), zipfile.ZipFile(self.path) as archive:
                yield _open_member(self.path, archive, self.member)
        else:
            yield load_npy(self.path)


@contextmanager
def _numpy_errors(path: Path) -> Iterator[None]:
    with file_errors(path):
        try:
            yield
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
            raise CalispanError(
                f"{path}: not a NumPy file of numbers, or a cut-off one ({error}). Save it again."
            ) from error


def load_npy(path: Path) -> NDArray[Any]:
    with _numpy_errors(path):
        return np.asarray(npy.open_memmap(path, "r"))


def npz_members(path: Path) -> dict[str, StoredArray]:
    members = {}
    with _numpy_errors(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            shape, _, dtype = _read_header(archive.open(name))
            members[name.removesuffix(".npy")] = StoredArray(
                path.absolute(), "npz", name, shape, dtype
            )
    return members


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)


def _open_member(path: Path, archive: zipfile.ZipFile, name: str) -> Any:
    """`numpy.load` would read the whole member into memory, once per chunk."""
    stream, entry = archive.open(name), archive.getinfo(name)
    shape, fortran, dtype = _read_header(stream)
    if entry.compress_type == zipfile.ZIP_STORED:
        header = np.fromfile(path, np.uint8, _ZIP_LOCAL_HEADER.size, offset=entry.header_offset)
        start = entry.header_offset + len(header) + sum(_ZIP_LOCAL_HEADER.unpack(header.data))
        return np.memmap(path, dtype, "r", start + stream.tell(), shape, "F" if fortran else "C")
    return npy.read_array(archive.open(name)) if fortran else _Rows(stream, shape[1:], dtype)


class _Rows:
    """Slices of a compressed member, taken in rising order."""

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._stream, self._start, self._shape, self._dtype = stream, stream.tell(), shape, dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        size, count = math.prod(self._shape) * self._dtype.itemsize, rows.stop - rows.start
        self._stream.seek(self._start + rows.start * size)
        values = np.frombuffer(self._stream.read(count * size), self._dtype)
        return values.reshape(count, *self._shape)
