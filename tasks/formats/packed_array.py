"""The array that `pack` writes: a plain Zarr array, with one stored chunk per task."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import file_errors
from calispan.tasks.formats.flushing import flush


def create(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], axis: int, size: int) -> None:
    import zarr

    chunks = [max(1, min(size, n) if i == axis else n) for i, n in enumerate(shape)]
    zarr.create_array(path, shape=shape, chunks=tuple(chunks), dtype=dtype, overwrite=True)


def write_block(path: Path, label: str, axis: int, rows: range, block: NDArray[Any]) -> None:
    """Write one whole chunk, so that it has one writer, and see it onto the disk."""
    import zarr

    if not block.size:
        return
    with file_errors(label, "write"):
        stored = zarr.open_array(path, mode="r+")
        index = tuple(rows.start // stored.chunks[axis] * (i == axis) for i in range(block.ndim))
        stored.blocks[index] = block
        file = path / stored.metadata.encode_chunk_key(index)
        if file.exists():  # A chunk of zeros is not stored.
            flush(file)


def tidy(path: Path) -> None:
    """Remove what a writer leaves if it is killed within a chunk."""
    for file in list(path.rglob("*.partial")):
        file.unlink(missing_ok=True)
