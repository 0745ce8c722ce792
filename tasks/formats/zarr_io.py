"""Recognise Zarr stores, and explain why one could not be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calispan.tasks.core.errors import CalispanError, file_errors

SUFFIX = ".zarr"


def is_store_name(path: str | Path) -> bool:
    return Path(path).suffix.lower() == SUFFIX


def is_zarr(path: Path) -> bool:
    return any((path / marker).exists() for marker in ("zarr.json", ".zgroup", ".zarray"))


@contextmanager
def zarr_errors(path: Path) -> Iterator[None]:
    with file_errors(path):
        path.stat()
        try:
            yield
        except (ValueError, KeyError, TypeError, RuntimeError, IndexError) as error:
            raise CalispanError(
                f"{path}: not a Zarr store of the kind expected, or a damaged one ({error}). "
                "Copy or create it again."
            ) from error
