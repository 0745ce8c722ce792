"""One job at a time writes an output. Whoever takes the lock clears up after a killed one."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from filelock import FileLock, Timeout

from calispan.pipeline.publishing import receipts
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.formats import zarr_commit
from calispan.tasks.formats.zarr_io import unless_damaged
from calispan.tasks.storage.lease import Lease
from calispan.tasks.storage.paths import discard, is_remote
from calispan.tasks.support.errors import file_errors, log

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def locked(outputs: Sequence[Output]) -> Iterator[None]:
    with ExitStack() as stack:
        # Every job takes its locks in the same order, so none can deadlock.
        for output in sorted(outputs, key=lambda output: (not output.is_store, str(output.target))):
            waiting = partial(log.info, f"Waiting for another job that is writing {output.path}.")
            with file_errors(output.path, "write"):
                if is_remote(output.path) or not _flock(stack, output, waiting):
                    stack.enter_context(Lease(output.target, output.beside("lease")).held(waiting))
                _recover(output)
        yield


def _flock(stack: ExitStack, output: Output, waiting: Callable[[], None]) -> bool:
    """False where the file system has no such locks."""
    path = output.beside("lock")
    # Its own fallback is a file that a job killed on another host would hold for ever.
    lock = FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            waiting()
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", errno.ENOSYS) not in _NO_FLOCK:
            raise
        discard(path)
        return False
    stack.callback(lock.release)
    # Removed while still held: filelock makes a waiter on a removed file start again.
    stack.callback(discard, path)
    return True


def _recover(output: Output) -> None:
    replaced = output.beside("replaced")
    if not is_remote(replaced) and replaced.is_dir():
        if not output.target.exists():
            replaced.replace(output.target)  # A job died between two renames.
        discard(replaced)
    receipts.settle(output)
    if output.is_store:
        with unless_damaged():  # Such a store is refused later, or replaced.
            zarr_commit.settle(output.target)
