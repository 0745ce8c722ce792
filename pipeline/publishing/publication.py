"""Publish one job's results to several outputs, exactly once each, however often it is killed."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from calispan.pipeline.publishing import receipts
from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output, PathArg
from calispan.pipeline.publishing.publish import Writer, commit, staged
from calispan.tasks.models.files import Pieces
from calispan.tasks.storage.paths import as_path, delete
from calispan.tasks.support.errors import CalispanError, file_errors, log
from calispan.tasks.support.interrupts import interrupts_deferred, pass_the_last_step

# A job removes its last receipt just after it lets go of its locks.
_SECONDS_TO_FINISH = 0.5


class Publication:
    """Stores are locked for the whole job, and files only while they are looked at or written."""

    def __init__(self, outputs: Sequence[Output], job: str, stack: ExitStack) -> None:
        self._outputs, self._job, self._stack = outputs, job, stack
        self._files = [output for output in outputs if not output.is_store]
        self._files_locked = False
        stack.enter_context(locked([output for output in outputs if output.is_store]))

    def unpublished(self) -> list[Output]:
        done = self._done()
        if done:  # The same command, run twice at once, may be about to finish its first run.
            time.sleep(_SECONDS_TO_FINISH)
            done = self._done()
        for output in done:
            log.info(f"{output.path} was already written by an earlier try.")
        return [output for output in self._outputs if output not in done]

    def publish(self, outputs: Sequence[Output], write: Writer) -> None:
        self._lock_files()
        # The first store goes last, so that it is finished only when everything is.
        ordered = [x for x in outputs if not x.is_store] + [x for x in outputs if x.is_store][::-1]
        with staged(ordered, write) as paths, interrupts_deferred():
            for output, ready in paths.items():
                with file_errors(output.path, "write"):
                    if not output.append:
                        receipts.void_others(output, self._job)
                    receipts.announce(output, self._job)
                commit(output, *ready)

    def tidy(self) -> None:
        """Leave only the first output's receipt."""
        self._lock_files()
        first, *others = self._outputs
        with file_errors(first.path, "write"):
            receipts.cover(first, self._job, others)
            for output in others:
                delete(receipts.path_of(output, self._job))

    def _lock_files(self) -> None:
        if not self._files_locked:
            self._stack.enter_context(locked(self._files))
            self._files_locked = True

    def _done(self) -> list[Output]:
        with locked(self._files), file_errors(self._outputs[0].path):
            names = {x for output in self._outputs for x in receipts.done(output, self._job)}
            return [x for x in self._outputs if str(x.target) in names and x.occupied]


@contextmanager
def open_publication(outputs: Sequence[Output], job: str) -> Iterator[Publication]:
    """Leaving it is the job's very last step. After that, the same command is a new job."""
    with ExitStack() as stack:
        publication = Publication(outputs, job, stack)
        yield publication
        publication.tidy()
    pass_the_last_step()
    with file_errors(outputs[0].path, "write"):
        delete(receipts.path_of(outputs[0], job))


@contextmanager
def open_files(
    paths: Iterable[PathArg], overwrite: bool, inputs: Collection[Path], job: str
) -> Iterator[Callable[[Mapping[Path, Pieces]], None]]:
    """Check the outputs now, and give the function that writes those that have a content.

    A job that is killed between two of them can be run again.
    """
    outputs: dict[Path, Output] = {}
    for path in paths:
        output = Output(as_path(path), overwrite)
        output.check_place(inputs)
        if outputs.setdefault(output.target, output) is not output:
            raise CalispanError(f"{path}: is given as an output twice. Give each its own name.")
    if not outputs:
        yield lambda _: None
        return
    with open_publication(list(outputs.values()), job) as publication:
        pending = publication.unpublished()
        for output in pending:
            output.check_replaceable()

        def publish(contents: Mapping[Path, Pieces]) -> None:
            def write(output: Output, path: Path) -> None:
                with path.open("wb") as file:
                    file.writelines(contents[output.path])

            publication.publish([output for output in pending if output.path in contents], write)

        yield publish
