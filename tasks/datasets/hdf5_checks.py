"""Ways in which HDF5 gives zeros, or a misleading error, in place of a dataset's values."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5z

from calispan.tasks.core.errors import CalispanError, warn
from calispan.tasks.storage.paths import is_remote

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


def check_stored(dataset: h5py.Dataset, path: Path) -> None:
    """What was never written, or has lost its source, reads as the fill value."""
    place = f"{path}: {dataset.name}"
    if dataset.is_virtual:
        for source in dataset.virtual_sources():
            if not _has_source(dataset.file, path, source.file_name, source.dset_name):
                raise CalispanError(
                    f"{place} takes its values from {source.dset_name} in {source.file_name}, "
                    "which cannot be found. Put that file beside it, on a disk."
                )
    elif dataset.size and not dataset.external:
        if dataset.id.get_space_status() == h5d.SPACE_STATUS_NOT_ALLOCATED:
            raise CalispanError(f"{place} was created, but never written. Write the data again.")
        if dataset.chunks:
            sizes = zip(dataset.shape, dataset.chunks, strict=True)
            expected = math.prod(-(-length // size) for length, size in sizes)
            if absent := expected - dataset.id.get_num_chunks():
                warn(
                    f"{place}: {absent:,} of {expected:,} chunks were never written, and read as "
                    f"{dataset.fillvalue}. Check that the data is complete."
                )


def _has_source(file: h5py.File, path: Path, name: str, member: str) -> bool:
    if name == ".":
        return member in file
    for home in () if is_remote(path) else (path.parent, Path()):
        with suppress(OSError), h5py.File(home / name, "r") as source:
            return member in source
    return "%" in name  # A pattern, which stands for as many files as there are.
