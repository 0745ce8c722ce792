"""Rows of .npy and .npz files.

They are read, and not mapped, since a mapped file that is cut short ends the process.
"""

import io
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from calispan.tasks.storage.paths import is_remote, open_binary, read_range, stamp
from calispan.tasks.support.errors import CalispanError, file_errors
from calispan.tasks.support.threads import parse_npy

_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # Bounds in the lengths of the name and extra fields.
DAMAGE = (
    *(ValueError, EOFError, SyntaxError, TypeError, KeyError, RuntimeError, struct.error),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    start: int | None
    """Where the values begin in the file, unless they are compressed."""


@contextmanager
def numpy_errors(path: Path) -> Iterator[None]:
    with file_errors(path):
        try:
            yield
        except DAMAGE as error:
            raise CalispanError(
                f"{path}: not a NumPy file of numbers, or a damaged or cut-off one ({error}). "
                "Save it again."
            ) from error


def read_npy(path: Path) -> NDArray[Any]:
    """Whole. Raises one of `DAMAGE`."""
    stream = io.BytesIO(path.read_bytes())
    return _values(_header(stream, 0), stream.read())


def npy_header(path: Path) -> Header:
    with numpy_errors(path), open_binary(path) as file:
        header = _header(file, 0)
        if file.tell() + math.prod(header.shape) * header.dtype.itemsize > file.seek(0, 2):
            raise EOFError("it is shorter than its header says")
        return header


def npz_headers(path: Path) -> dict[str, Header]:
    with numpy_errors(path):
        return dict(_checked_headers(path.absolute(), tuple(stamp(path))))


@lru_cache(4)
def _checked_headers(path: Path, _stamp: object) -> dict[str, Header]:
    """Tasks read only their own rows, so the checksums are checked here, once."""
    found = {}
    with open_binary(path) as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            start = None
            if entry.compress_type == zipfile.ZIP_STORED:
                file.seek(entry.header_offset)
                lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
                start = file.tell() + sum(lengths)
            with archive.open(entry) as member:
                found[entry.filename] = _header(member, start)
                while member.read(2**22):
                    pass
    return found


def stored_rows(path: Path, header: Header) -> Any:
    """Something to slice."""
    assert header.start is not None
    if not header.fortran:
        return _Rows(header, partial(_read_from, path, header.start))
    if is_remote(path):
        return _values(header, read_range(path, header.start, None))
    return np.memmap(path, header.dtype, "r", header.start, header.shape, "F")


def compressed_rows(archive: zipfile.ZipFile, name: str) -> Any:
    """Slices must be taken in rising order."""
    stream = archive.open(name)
    header, start = _header(stream, None), stream.tell()

    def read(offset: int, length: int) -> bytes:
        stream.seek(start + offset)
        return stream.read(length)

    return _values(header, stream.read()) if header.fortran else _Rows(header, read)


def _read_from(path: Path, start: int, offset: int, length: int) -> bytes:
    return read_range(path, start + offset, length)


def _header(stream: IO[bytes], start: int | None) -> Header:
    first = npy.read_magic(stream) == (1, 0)
    found = parse_npy(npy.read_array_header_1_0 if first else npy.read_array_header_2_0, stream)
    if found[2].hasobject:
        raise ValueError("it holds Python objects")
    return Header(*found, None if start is None else start + stream.tell())


def _values(header: Header, content: bytes) -> NDArray[Any]:
    values = np.frombuffer(content, header.dtype, math.prod(header.shape))
    return values.reshape(header.shape, order="F" if header.fortran else "C")


@dataclass(frozen=True)
class _Rows:
    header: Header
    read: Callable[[int, int], bytes]

    def __getitem__(self, rows: Any) -> Any:
        header = self.header._replace(shape=(rows.stop - rows.start, *self.header.shape[1:]))
        size = math.prod(header.shape[1:]) * header.dtype.itemsize
        return _values(header, self.read(rows.start * size, header.shape[0] * size))
