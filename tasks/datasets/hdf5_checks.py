"""Ways in which HDF5 gives zeros, or a misleading error, in place of a dataset's values."""

import math
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5z
from numpy.typing import NDArray

from calispan.tasks.storage.paths import is_remote, real
from calispan.tasks.support.errors import CalispanError

_FILTERS = {307: "BZip2", 32001: "Blosc", 32004: "LZ4", 32008: "Bitshuffle", 32013: "ZFP"}
_FILTERS |= {32015: "Zstd", 32026: "Blosc2"}


def check_filters(dataset: Any, label: object) -> None:
    """Takes h5py's low-level handle. hdf5plugin is used if it is installed."""
    properties = dataset.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5z.filter_avail(code):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401
        if not h5z.filter_avail(code):
            name = _FILTERS.get(code) or name.decode(errors="replace") or f"filter {code}"
            raise CalispanError(
                f"{label}: is compressed with {name}, which h5py lacks. "
                "Install it, on any workers too, with: pip install hdf5plugin"
            )


def unwritten_rows(dataset: h5py.Dataset, path: Path) -> NDArray[np.bool_]:
    """The rows of which some part was never written, and so reads as the fill value."""
    place, rows = f"{path}: {dataset.name}", np.zeros((dataset.shape or (1,))[0], bool)
    if dataset.is_virtual:
        covered = np.zeros(len(rows))
        for source in dataset.virtual_sources():
            gaps = _source_has_gaps(dataset, path, source.file_name, source.dset_name)
            if "%" in source.file_name:  # A pattern, which stands for as many files as there are.
                return rows
            first, last = (corner[0] for corner in source.vspace.get_select_bounds())
            covered[first : last + 1] += source.vspace.get_select_npoints() / (last + 1 - first)
            rows[first : last + 1] |= gaps
        unmapped = (covered.sum() < dataset.size - 0.5) & (covered < dataset.size / len(rows))
        return np.asarray(rows | unmapped)
    for name, *_ in dataset.external or ():
        if is_remote(path) or real(path).parent not in real(Path(name)).parents:
            raise CalispanError(
                f"{place} takes its bytes from a file outside its own folder. Store them in it."
            )
    if not dataset.size or dataset.external:
        return rows
    if not dataset.chunks:
        return rows | bool(dataset.id.get_space_status() == h5d.SPACE_STATUS_NOT_ALLOCATED)
    grid = [-(-length // size) for length, size in zip(dataset.shape, dataset.chunks, strict=True)]
    starts: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: starts.append(chunk.chunk_offset))
    inside = (x[0] for x in starts if all(map(int.__lt__, x, dataset.shape)))
    bands = np.bincount([start // dataset.chunks[0] for start in inside], minlength=grid[0])
    return (bands < math.prod(grid[1:])).repeat(dataset.chunks[0])[: len(rows)]


def other_files(dataset: h5py.Dataset, path: Path) -> list[Path]:
    """Those that hold its values, apart from the file that was opened."""
    if is_remote(path):
        return []
    names = [dataset.file.filename, *(name for name, *_ in dataset.external or ())]
    names += [x.file_name for x in dataset.virtual_sources()] if dataset.is_virtual else []
    found = {real(home / name) for name in names for home in (path.parent, Path())}
    return sorted(file for file in found - {real(path)} if file.is_file())


def _source_has_gaps(dataset: h5py.Dataset, path: Path, name: str, member: str) -> bool:
    for home in () if is_remote(path) and name != "." else (path.parent, Path()):
        with (
            suppress(OSError, KeyError),
            nullcontext(dataset.file) if name == "." else h5py.File(home / name, "r") as file,
        ):
            return not file[member].is_virtual and bool(unwritten_rows(file[member], path).any())
    if "%" in name:
        return False
    raise CalispanError(
        f"{path}: {dataset.name} takes its values from {member} in {name}, which cannot be found. "
        "Put that file beside it, on a disk."
    )
