"""Replace outputs safely: lock them, write each one aside, then put them all in place."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.formats import zarr_commit
from calispan.tasks.storage.durable import check_lease, flush_all, upload, write_whole
from calispan.tasks.storage.paths import copy_file, delete_file, discard, flush, is_remote
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import file_errors
from calispan.tasks.support.interrupts import interrupts_deferred

Companion = tuple[Path, bytes | None]
"""A small file that belongs beside an output, with its content, or None if it must go."""
Writer = Callable[[Output, Path], Companion | None]


class Staged(NamedTuple):
    path: Path
    companion: Companion | None


def publish_one(output: Output, write: Callable[[Path], object]) -> None:
    def write_only(_: Output, path: Path) -> None:
        write(path)

    with locked([output]), staged([output], write_only) as found, interrupts_deferred():
        commit(output, *found[output])


@contextmanager
def staged(outputs: Sequence[Output], write: Writer) -> Iterator[dict[Output, Staged]]:
    """Have `write` make each output at the path that it is given. If one fails, none changes."""
    with ExitStack() as stack:
        paths = {}
        for output in outputs:
            path = output.beside(f"{secrets.token_hex(8)}.staged")
            if is_remote(path) and not output.is_store:  # Its writer may need to seek.
                path = stack.enter_context(Scratch()).folder / "output"
            stack.callback(discard, path)
            with file_errors(output.path, "write"):
                output.check_replaceable()  # Again: another job may have made it meanwhile.
                paths[output] = Staged(path, write(output, path))
                seal(output, path)
        yield paths


def seal(output: Output, path: Path) -> None:
    """Make what was written at `path` ready to take the output's place."""
    if not is_remote(output.path):
        flush_all(path)
        if output.target.exists():
            shutil.copymode(output.target, path)


def commit(output: Output, path: Path, companion: Companion | None = None) -> None:
    target = output.target
    with file_errors(output.path, "write"):
        check_lease(target, thoroughly=True)
        if companion:
            beside, content = companion
            delete_file(beside) if content is None else write_whole(beside, content)
        if output.is_store and (is_remote(target) or zarr_commit.grows(path)):
            zarr_commit.install(path, target)
        elif is_remote(target):
            upload(target, partial(copy_file, path))
        else:
            # A rename cannot replace a folder, so an old store moves out of the way first.
            if target.is_dir():
                _rename(target, output.beside("replaced"))
            _rename(path, target)
            discard(output.beside("replaced"))


def _rename(source: Path, target: Path) -> None:
    source.replace(target)
    flush(target.parent)
