"""Replace outputs safely: lock them, write each one aside, then put them all in place."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from calispan.pipeline.publishing.locks import check_still_locked, locked
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.core.errors import file_errors
from calispan.tasks.core.interrupts import interrupts_deferred
from calispan.tasks.formats import zarr_commit
from calispan.tasks.storage.durable import flush, flush_all
from calispan.tasks.storage.paths import copy_file, discard, is_remote
from calispan.tasks.storage.scratch import Scratch

Writer = Callable[[Output, Path], None]


def publish_one(output: Output, write: Callable[[Path], object]) -> None:
    def write_only(_: Output, path: Path) -> None:
        write(path)

    _publish([output], write_only)


def publish_bytes(contents: Mapping[Output, bytes]) -> None:
    def write(output: Output, path: Path) -> None:
        path.write_bytes(contents[output])

    _publish(list(contents), write)


def _publish(outputs: Sequence[Output], write: Writer) -> None:
    with locked(outputs), staged(outputs, write, "staged") as paths, interrupts_deferred():
        for output, path in paths.items():
            commit(output, path)


@contextmanager
def staged(outputs: Sequence[Output], write: Writer, name: str) -> Iterator[dict[Output, Path]]:
    """Have `write` make each output at the path that it is given. If one fails, none changes."""
    with ExitStack() as stack:
        paths = {}
        for output in outputs:
            path = output.beside(name)
            if is_remote(path) and not output.is_store:  # Its writer may need to seek.
                path = stack.enter_context(Scratch()).folder / "output"
            stack.callback(discard, path)
            stage(output, path, write)
            paths[output] = path
        yield paths


def stage(output: Output, path: Path, write: Writer) -> None:
    with file_errors(output.path, "write"):
        output.check_replaceable()  # Again: another job may have made it since this one began.
        write(output, path)
        seal(output, path)


def seal(output: Output, path: Path) -> None:
    """Make what was written at `path` ready to take the output's place."""
    if not is_remote(output.path):
        flush_all(path)
        if output.target.exists():
            shutil.copymode(output.target, path)


def commit(output: Output, path: Path) -> None:
    target = output.target
    with file_errors(output.path, "write"):
        check_still_locked(output)
        if output.is_store and (is_remote(target) or zarr_commit.grows(path)):
            zarr_commit.install(path, target)
        elif is_remote(target):
            copy_file(path, target)
        else:
            # A rename cannot replace a folder, so an old store moves out of the way first.
            if target.is_dir():
                _rename(target, output.beside("replaced"))
            _rename(path, target)
            discard(output.beside("replaced"))


def _rename(source: Path, target: Path) -> None:
    source.replace(target)
    flush(target.parent)
