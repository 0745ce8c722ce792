"""The array that `pack` writes: a plain Zarr array, with one stored chunk per task."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.storage.paths import delete, files_under, flush, for_zarr
from calispan.tasks.support.errors import file_errors

MARK, _VERSION = "calispan_packed", 1
"""The attribute which says that every chunk was stored, so that a missing one is damage."""


def create(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], axis: int, size: int) -> None:
    import zarr
    from zarr.codecs import ZstdCodec

    chunks = [max(1, min(size, n) if i == axis else n) for i, n in enumerate(shape)]
    zarr.create_array(
        for_zarr(path),
        shape=shape,
        chunks=tuple(chunks),
        dtype=dtype,
        compressors=ZstdCodec(checksum=True),
        attributes={MARK: _VERSION},
        overwrite=True,
    )


def write_block(path: Path, label: str, axis: int, rows: range, block: NDArray[Any]) -> None:
    """Write one whole chunk, so that it has one writer, and see it onto the disk."""
    import zarr

    if not block.size:
        return
    with file_errors(label, "write"):
        stored = zarr.open_array(for_zarr(path), mode="r+").with_config(
            {"write_empty_chunks": True}
        )
        index = tuple(rows.start // stored.chunks[axis] * (i == axis) for i in range(block.ndim))
        stored.blocks[index] = block
        flush(path / stored.metadata.encode_chunk_key(index))


def tidy(path: Path) -> None:
    """Remove what a writer leaves if it is killed within a chunk."""
    for name in [name for name in files_under(path) if name.endswith(".partial")]:
        delete(path / name)
