"""One job at a time writes an output. Whoever takes the lock clears up after a killed one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from calispan.pipeline.publishing import receipts
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.formats import zarr_commit
from calispan.tasks.formats.zarr_io import unless_damaged
from calispan.tasks.storage.locking import lock
from calispan.tasks.storage.paths import discard, is_remote
from calispan.tasks.support.errors import file_errors, log


@contextmanager
def locked(outputs: Sequence[Output]) -> Iterator[None]:
    with ExitStack() as stack:
        # Every job takes its locks in the same order, so none can deadlock.
        for output in sorted(outputs, key=lambda output: (not output.is_store, str(output.target))):
            waiting = partial(log.info, f"Waiting for another job that is writing {output.path}.")
            with file_errors(output.path, "write"):
                stack.enter_context(lock(output.target, waiting))
                _recover(output)
        yield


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
