"""Replace outputs safely: lock them, write each one aside, then rename them all."""

import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.core.errors import file_errors, log
from calispan.tasks.formats.flushing import flush

Writer = Callable[[Output, Path], None]


def publish(outputs: Sequence[Output], write: Writer) -> None:
    """Have `write` make each output at the path that it is given. If one fails, none changes."""
    with locked(outputs):
        staged = {output: output.beside("staged") for output in outputs}
        try:
            for output, path in staged.items():
                output.check_finished()
                stage(output, path, write)
            commit(staged)
        finally:
            for path in staged.values():
                remove(path)


def publish_one(output: Output, write: Callable[[Path], object]) -> None:
    def write_only(_: Output, path: Path) -> None:
        write(path)

    publish([output], write_only)


def publish_bytes(contents: Mapping[Output, bytes]) -> None:
    def write(output: Output, path: Path) -> None:
        path.write_bytes(contents[output])

    publish(list(contents), write)


@contextmanager
def locked(outputs: Sequence[Output]) -> Iterator[None]:
    with ExitStack() as stack:
        # Every job takes its locks in the same order, so none can deadlock.
        for output in sorted(outputs, key=lambda output: (not output.is_store, output.target)):
            path = output.beside("lock")
            lock = FileLock(path)
            with file_errors(output.path, "write"):
                try:
                    lock.acquire(timeout=1)
                except Timeout:
                    log.info(f"Waiting for another job that is writing {output.path}.")
                    lock.acquire()
            stack.callback(lock.release)
            # Removed while still held: filelock makes a waiter on a removed file start again.
            stack.callback(remove, path)
            if output.beside("replaced").is_dir() and not output.target.exists():
                output.beside("replaced").replace(output.target)  # A job died between renames.
        yield


def stage(output: Output, path: Path, write: Writer) -> None:
    with file_errors(output.path, "write"):
        output.check_replaceable()  # Again: another job may have made it since this one began.
        remove(path)
        write(output, path)
        seal(output, path)


def seal(output: Output, path: Path) -> None:
    """Make what was written at `path` ready to take the output's place."""
    flush_all(path)
    if output.target.exists():
        shutil.copymode(output.target, path)


def flush_all(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        flush(file)


def stamp(path: Path) -> list[int]:
    """What a rename keeps and any other change does not."""
    if not path.exists():
        return []
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def commit(staged: dict[Output, Path]) -> None:
    with _interrupts_deferred():
        for output, path in staged.items():
            with file_errors(output.path, "write"):
                # A rename cannot replace a folder, so an old store moves out of the way first.
                replaced = output.beside("replaced")
                if output.target.is_dir():
                    remove(replaced)
                    _rename(output.target, replaced)
                _rename(path, output.target)
                remove(replaced)


def _rename(source: Path, target: Path) -> None:
    source.replace(target)
    flush(target.parent)


def remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back for the few renames, so that outputs change together."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
