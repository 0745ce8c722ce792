"""A lock for places that have none of their own: buckets, and file systems without flock.

Each job that wants it puts a file into the lock's folder, and then lists the folder. It holds the
lock if it is alone there. Of two that try at once, at least one sees the other, and both may step
back. So this needs no conditional write, only listings that show what has been written.

The holder keeps rewriting its file. One that stays the same for a whole lease is a dead job's.
"""

import random
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from calispan.tasks.storage.paths import discard, files_under, is_remote, make_folder, stamp

LEASE_SECONDS = 20.0
_RENEWALS, _LONGEST_PAUSE_SECONDS = 10, 0.4


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewed = 0.0

    def acquire(self, waiting: Callable[[], object]) -> None:
        """`waiting` is called once, if another job has it."""
        seen: dict[str, tuple[bytes, float]] = {}
        while not self._try():
            if not seen:
                waiting()
            for name in files_under(self._folder):
                with suppress(FileNotFoundError):
                    content, now = (self._folder / name).read_bytes(), time.monotonic()
                    if name not in seen or seen[name][0] != content:
                        seen[name] = content, now
                    elif now - seen[name][1] > LEASE_SECONDS:
                        discard(self._folder / name)
            time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
        self._renewer.start()

    def is_held(self) -> bool:
        """False if this job stood still for so long that another may take it for dead."""
        fresh = time.monotonic() - self._renewed < LEASE_SECONDS / 2
        return fresh and list(files_under(self._folder)) == [self._file.name]

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        discard(self._file)
        if not is_remote(self._folder):
            with suppress(OSError):
                self._folder.rmdir()

    def _try(self) -> bool:
        if any(files_under(self._folder)):
            return False
        alone = False
        try:
            with suppress(*() if is_remote(self._folder) else (FileNotFoundError,)):
                make_folder(self._folder)  # Its last holder may be removing it just now.
                self._write()
                alone = list(files_under(self._folder)) == [self._file.name]
        finally:
            if not alone:
                discard(self._file)
        return alone

    def _write(self) -> None:
        started = time.monotonic()
        self._file.write_text(uuid.uuid4().hex)
        self._renewed = started

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(Exception):  # The next try may get through. If not, `is_held` says so.
                if not stamp(self._file):
                    return
                self._write()
