"""A lock for places that have none of their own: buckets, and file systems without flock.

Each job that wants it puts a file into the lock's folder, and then lists the folder. It holds the
lock if it is alone there. Of two that try at once, at least one sees the other, and both may step
back. So this needs no conditional write, only listings that show what has been written.

The holder keeps rewriting its file. One that stays the same for a whole lease is a dead job's.

A request can hang for longer than that, and still arrive. So the holder changes its output only by
copying a draft, and the next holder first deletes all drafts. A late copy then has no source.
"""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calispan.tasks.storage.paths import delete_file, files_under, is_file, is_remote, make_folder
from calispan.tasks.support.errors import ResourceError

LEASE_SECONDS = 20.0
_RENEWALS, _LONGEST_PAUSE_SECONDS, _TRIES_TO_DELETE, _TRIES_TO_LIST = 10, 0.4, 3, 10
_DRAFT = ".draft"

_held: dict[str, "Lease"] = {}


def lease_on(path: Path) -> "Lease | None":
    """The one that this process holds on that output, or on the store that it lies in."""
    found = (lease for name, lease in list(_held.items()) if f"{path}/".startswith(f"{name}/"))
    return next(found, None)


class Lease:
    def __init__(self, target: Path, folder: Path) -> None:
        self._target, self._folder, self._file = target, folder, folder / uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewed, self._unlisted = 0.0, 0

    @contextmanager
    def held(self, waiting: Callable[[], object]) -> Iterator[None]:
        """`waiting` is called once, if another job has it."""
        try:
            self._acquire(waiting)
            self._renewer.start()
            _held[str(self._target)] = self
            for name in filter(lambda name: name.endswith(_DRAFT), files_under(self._folder)):
                delete_file(self._folder / name)
            yield
        finally:
            self._release()

    def check(self, thoroughly: bool = False) -> None:
        """Fail if this job stood still for so long that another may have taken it for dead."""
        alone = not thoroughly or self._holders() == [self._file.name]
        if not alone or time.monotonic() - self._renewed > LEASE_SECONDS * 0.9:
            raise ResourceError(
                f"{self._target}: this job was cut off from it for so long that it lost its turn "
                "to write. Run the same command again."
            )

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A name that the next holder is sure to delete."""
        path = self._folder / f"{uuid.uuid4().hex}{_DRAFT}"
        try:
            yield path
        finally:
            _discard(path)

    def _acquire(self, waiting: Callable[[], object]) -> None:
        seen: dict[str, tuple[bytes, float]] = {}
        while not self._try():
            if not seen:
                waiting()
            for name in self._holders():
                with suppress(FileNotFoundError):
                    content, now = (self._folder / name).read_bytes(), time.monotonic()
                    if name not in seen or seen[name][0] != content:
                        seen[name] = content, now
                    elif now - seen[name][1] > LEASE_SECONDS:
                        self._remove(self._folder / name)
            time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))

    def _release(self) -> None:
        self._released.set()
        if self._renewer.ident:
            self._renewer.join()
        if _held.get(str(self._target)) is self:
            del _held[str(self._target)]
        _discard(self._file)
        if not is_remote(self._folder):
            with suppress(OSError):
                self._folder.rmdir()

    def _try(self) -> bool:
        if self._holders():
            return False
        with suppress(*() if is_remote(self._folder) else (FileNotFoundError,)):
            make_folder(self._folder)  # Its last holder may be removing it just now.
            self._renewed = time.monotonic()
            self._file.write_text(uuid.uuid4().hex)
            if (holders := self._holders()) == [self._file.name]:
                return True
            self._unlisted = 0 if holders else self._unlisted + 1
        self._remove(self._file)
        if self._unlisted == _TRIES_TO_LIST:
            raise ResourceError(
                f"{self._target}: its server does not list what was just written, so jobs cannot "
                "take turns there. Write to another place."
            )
        return False

    def _remove(self, file: Path) -> None:
        """A file that stays would keep every job waiting."""
        delete_file(file)
        if is_file(file):
            raise ResourceError(f"{file}: cannot delete it. Allow calispan to delete there.")

    def _holders(self) -> list[str]:
        return [name for name in files_under(self._folder) if not name.endswith(_DRAFT)]

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(Exception):  # The next try may get through. If not, `check` says so.
                started = time.monotonic()
                if not is_file(self._file):
                    return
                self._file.write_text(uuid.uuid4().hex)
                if time.monotonic() - self._renewed > LEASE_SECONDS:
                    return  # Another job may have come and gone.
                self._renewed = started


def _discard(file: Path) -> None:
    for _ in range(_TRIES_TO_DELETE):
        with suppress(Exception):
            return delete_file(file)
