"""Handles on stacked arrays, wherever they are kept. Opening them gives something to slice."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.hdf5_checks import check_filters, other_files, unwritten_rows
from calispan.tasks.datasets.numpy_files import Header, compressed_rows, numpy_errors, stored_rows
from calispan.tasks.formats import packed_array
from calispan.tasks.formats.hdf5 import read_hdf5
from calispan.tasks.formats.zarr_io import zarr_errors
from calispan.tasks.storage.paths import files_under, for_zarr, open_binary
from calispan.tasks.support.errors import CalispanError

_ROWS_TO_SEE, _MOST_FLAG_VALUES = 16, 8


@dataclass(frozen=True)
class StoredArray:
    path: Path
    kind: str
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    header: Header | None = None
    gaps: NDArray[np.bool_] | None = field(default=None, compare=False)
    """The rows that were not stored, if there are any."""
    gaps_are_zeros: bool = False
    """Whether its writer may have left them out for being all zero, as Zarr's do."""
    shard_fill: Any = None
    """In a sharded array, the fill value. No listing shows what a shard lacks."""
    other_files: tuple[Path, ...] = ()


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


def hdf5_array(path: Path, dataset: Any) -> StoredArray:
    gaps = unwritten_rows(dataset, path)
    found = StoredArray(path.absolute(), "hdf5", dataset.name, dataset.shape or (), dataset.dtype)
    files = tuple(other_files(dataset, path))
    return replace(found, gaps=gaps if gaps.any() else None, other_files=files)


def zarr_array(path: Path, array: Any) -> StoredArray:
    """Zarr reads a chunk that is not there as its fill value."""
    found = StoredArray(path.absolute(), "zarr", array.path, array.shape, array.dtype)
    if not array.shape or not array.size:
        return found
    sizes, stored = array.shards or array.chunks, set(files_under(path / array.path))
    grid = [-(-length // size) for length, size in zip(array.shape, sizes, strict=True)]
    keys = map(array.metadata.encode_chunk_key, np.ndindex(*grid))
    present = np.array([key in stored for key in keys]).reshape(grid[0], -1)
    if packed_array.MARK in array.attrs and not present.all():
        raise CalispanError(
            f"{path}: {(~present).sum():,} of {present.size:,} chunks are missing. Copy it again, "
            "or pack it again."
        )
    gaps = ~present.any(axis=1).repeat(sizes[0])[: array.shape[0]]
    fill = array.fill_value if array.shards else None
    return replace(found, gaps=gaps if gaps.any() else None, gaps_are_zeros=True, shard_fill=fill)


def missing_rows(arrays: Sequence[StoredArray]) -> NDArray[np.bool_] | None:
    """The samples that these inputs lack. A mask or a flag may be all zero beside real values."""
    if all(array.gaps is None for array in arrays):
        return None
    gaps = np.array([np.zeros(x.shape[0], bool) if x.gaps is None else x.gaps for x in arrays])
    lost = [not x.gaps_are_zeros or _is_dense(x, own) for x, own in zip(arrays, gaps, strict=True)]
    return np.asarray(gaps.all(axis=0) | gaps[lost].any(axis=0))


def _is_dense(array: StoredArray, gaps: NDArray[np.bool_]) -> bool:
    """Whether the rows that it does have hold many different values, and none is blank."""
    if gaps.all() or not gaps.any():
        return False
    first = int(gaps.argmin())
    with open_arrays([array]) as (opened,):
        rows = opened[first : first + _ROWS_TO_SEE][~gaps[first : first + _ROWS_TO_SEE]]
    return bool(
        len(np.unique(rows)) > _MOST_FLAG_VALUES and rows.reshape(len(rows), -1).any(1).all()
    )
