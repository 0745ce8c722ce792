"""The one place that opens HDF5 files and explains why that failed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from calispan.tasks.errors import CalispanError, ResourceError, file_errors

_LOCK_ERRORS = (errno.EAGAIN, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
SUFFIXES = (".h5", ".hdf5")


@contextmanager
def read_hdf5(path: Path, label: object = None) -> Iterator[h5py.File]:
    """Open for reading. Damage that the block meets is reported against the file, too."""
    label = label or path
    with file_errors(label):
        try:
            with h5py.File(path, "r") as file:
                yield file
        except (OSError, KeyError, RuntimeError, UnicodeError) as error:
            code = getattr(error, "errno", None)
            if code in _LOCK_ERRORS:
                raise ResourceError(
                    f"{label}: cannot lock it. Close the program that is writing it or, on a "
                    "network mount without locks, set HDF5_USE_FILE_LOCKING=FALSE."
                ) from error
            if code:
                raise
            raise CalispanError(
                f"{label}: not an HDF5 file, or a damaged or cut-off one ({error}). "
                "Copy or create it again."
            ) from error


@contextmanager
def write_hdf5(path: Path, mode: str = "w") -> Iterator[h5py.File]:
    """Open a file that no one else can see yet."""
    # Through a Python file, a full disk is a plain OSError, and HDF5 can still close cleanly.
    with path.open(f"{mode[0]}+b") as stream, h5py.File(stream, mode) as file:
        yield file
