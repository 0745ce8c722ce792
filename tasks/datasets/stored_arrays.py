"""Handles on stacked arrays, wherever they are kept. Opening them gives something to slice."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calispan.tasks.core.errors import CalispanError, warn
from calispan.tasks.datasets.hdf5_checks import check_filters
from calispan.tasks.datasets.numpy_files import Header, compressed_rows, numpy_errors, stored_rows
from calispan.tasks.formats import packed_array
from calispan.tasks.formats.hdf5 import read_hdf5
from calispan.tasks.formats.zarr_io import zarr_errors
from calispan.tasks.storage.paths import for_zarr, open_binary


@dataclass(frozen=True)
class StoredArray:
    path: Path
    kind: str
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    header: Header | None = None


def numpy_array(path: Path, member: str, header: Header) -> StoredArray:
    return StoredArray(path.absolute(), "numpy", member, header.shape, header.dtype, header)


@contextmanager
def open_arrays(arrays: Sequence[StoredArray]) -> Iterator[list[Any]]:
    """They are all in one file, which is opened once."""
    path, kind = arrays[0].path, arrays[0].kind
    if kind == "hdf5":
        with read_hdf5(path) as file:
            found = [file[array.member] for array in arrays]
            for dataset in found:
                check_filters(dataset.id, path)
            yield found
    elif kind == "zarr":
        import zarr

        with zarr_errors(path):
            yield [zarr.open_array(for_zarr(path), path=x.member, mode="r") for x in arrays]
    else:
        with numpy_errors(path), ExitStack() as stack:
            stored = {x: x.header for x in arrays if x.header and x.header.start is not None}
            if len(stored) < len(arrays):
                archive = zipfile.ZipFile(stack.enter_context(open_binary(path)))
            yield [
                stored_rows(path, stored[x]) if x in stored else compressed_rows(archive, x.member)
                for x in arrays
            ]


def check_chunks(array: Any, path: Path) -> None:
    """Zarr reads a chunk that is not there as its fill value, and many writers leave zeros out."""
    sizes = zip(array.shape, array.shards or array.chunks, strict=True)
    expected = math.prod(-(-length // size) for length, size in sizes)
    absent = expected - array.nchunks_initialized * math.prod(array.chunks) // math.prod(
        array.shards or array.chunks
    )
    place = f"{path}: {absent:,} of {expected:,} chunks" + (
        f" of '{array.path}'" * bool(array.path)
    )
    if absent > 0 and packed_array.MARK in array.attrs:
        raise CalispanError(f"{place} are missing. Copy it again, or pack it again.")
    if absent > 0:
        warn(f"{place} are absent, and read as {array.fill_value}. Check that none was lost.")
