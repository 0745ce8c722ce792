"""Temporary folders that do not outlive a killed job for long: the next one removes them."""

import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from calispan.tasks.storage.paths import discard
from calispan.tasks.support.errors import file_errors

_PREFIX, _LOCK = "calispan-scratch-", "in-use"
_SECONDS_TO_LOCK = 60


class Scratch:
    """A folder that lasts until it is closed, or as long as this object does."""

    def __init__(self) -> None:
        with file_errors(tempfile.gettempdir(), "write"):
            _sweep()
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            lock = FileLock(self.folder / _LOCK, thread_local=False)
            lock.acquire()
            (self.folder / "ready").touch()
        self.close = weakref.finalize(self, _remove, self.folder, lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()  # A copy in another process owns nothing.


def _remove(folder: Path, lock: FileLock) -> None:
    discard(folder)
    lock.release()


def _sweep() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, or another user's.
            is_old = time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK
            if is_old or (folder / "ready").exists():
                with FileLock(folder / _LOCK, blocking=False):
                    discard(folder)
