"""The one place that opens HDF5 files and explains why that failed."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import h5py

from calispan.tasks.storage.paths import is_file, is_remote, open_binary, read_range
from calispan.tasks.support.errors import CalispanError, ResourceError, file_errors

_LOCK_ERRORS = (errno.EAGAIN, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_METADATA_CACHE_BYTES = 64 * 1024
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
SUFFIXES = (".h5", ".hdf5")


def is_hdf5(path: Path) -> bool:
    with file_errors(path):
        if not is_remote(path):
            return bool(h5py.is_hdf5(path))
        return is_file(path) and read_range(path, 0, len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def read_hdf5(path: Path, label: object = None) -> Iterator[h5py.File]:
    """Open for reading. Damage that the block meets is reported against the file, too."""
    label = label or path
    with file_errors(label):
        try:
            with (
                open_binary(path) if is_remote(path) else nullcontext(path) as source,
                h5py.File(source, "r") as file,
            ):
                _shrink_cache(file)
                yield file
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            code = getattr(error, "errno", None)
            if code in _LOCK_ERRORS:
                raise ResourceError(
                    f"{label}: cannot lock it. Close the program that is writing it or, on a "
                    "network mount without locks, set HDF5_USE_FILE_LOCKING=FALSE."
                ) from error
            if code or isinstance(error, FileNotFoundError | PermissionError):
                raise
            raise CalispanError(
                f"{label}: not an HDF5 file, or a damaged or cut-off one ({error}). "
                "Copy or create it again."
            ) from error


@contextmanager
def write_hdf5(path: Path, **options: Any) -> Iterator[h5py.File]:
    """Open a file that no one else can see yet."""
    # Through a Python file, a full disk is a plain OSError, and HDF5 can still close cleanly.
    with path.open("w+b") as stream, h5py.File(stream, "w", **options) as file:
        yield file


@contextmanager
def copy_into_hdf5(path: Path, mode: str) -> Iterator[h5py.File]:
    """Like `write_hdf5` and twice as fast, but safe on a full disk only if no dataset is opened."""
    try:
        with h5py.File(path, mode, locking=False) as file:
            _shrink_cache(file)
            yield file
    except (RuntimeError, ValueError, KeyError) as error:
        cause = re.search(r"errno = (\d+)", str(error))
        if not cause:
            raise
        raise OSError(int(cause[1]), os.strerror(int(cause[1]))) from error


def _shrink_cache(file: h5py.File) -> None:
    """ONE's layouts have countless objects that are each met once, so caching them only costs."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = _METADATA_CACHE_BYTES
    config.incr_mode = config.decr_mode = 0  # It still grows to hold a large group's names.
    file.id.set_mdc_config(config)
