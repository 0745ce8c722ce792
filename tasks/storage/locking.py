"""Take turns at a file or a store: by the file system's own lock, or else by a lease."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from calispan.tasks.storage.lease import Lease
from calispan.tasks.storage.paths import beside, discard, is_remote

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def lock(target: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """`waiting` is called once, if another job has it."""
    with ExitStack() as stack:
        if is_remote(target) or not _flock(stack, beside(target, "lock"), waiting):
            stack.enter_context(Lease(target, beside(target, "lease")).held(waiting))
        yield


def _flock(stack: ExitStack, path: Path, waiting: Callable[[], None]) -> bool:
    """False where the file system has no such locks."""
    # Its own fallback is a file that a job killed on another host would hold for ever.
    held = FileLock(path, fallback_to_soft=False)
    try:
        try:
            held.acquire(timeout=1)
        except Timeout:
            waiting()
            held.acquire()
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", errno.ENOSYS) not in _NO_FLOCK:
            raise
        discard(path)
        return False
    stack.callback(held.release)
    # Removed while still held: filelock makes a waiter on a removed file start again.
    stack.callback(discard, path)
    return True
