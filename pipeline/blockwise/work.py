"""The Zarr store that keeps a job's finished blocks, so that the same command resumes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from calispan.pipeline.execution.job import Fingerprint, is_bad_input, job_token
from calispan.pipeline.execution.kept import finish_kept, open_kept
from calispan.pipeline.execution.work_store import WorkStore, can_resume
from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output, PathArg
from calispan.tasks.formats.zarr_io import attributes, unless_damaged, write_group
from calispan.tasks.storage.paths import discard, exists, files_under
from calispan.tasks.support.errors import CalispanError, file_errors


@contextmanager
def open_work(
    output: Path, runs: PathArg | None, fingerprint: Fingerprint, inputs: Iterable[Path]
) -> Iterator[WorkStore]:
    """Without `runs`, it is hidden beside the output, until that is written."""
    if runs is not None:
        with open_kept(runs, "quantize", fingerprint, inputs) as kept:
            try:
                yield kept
            except CalispanError as error:
                if is_bad_input(error) and _has_blocks(kept):
                    finish_kept(kept)
                raise
            finish_kept(kept)
        return
    store, owner = Output(Output(output).beside("blocks.zarr")), {"job": job_token(fingerprint)}
    work, is_ours = WorkStore(Output(output), store.path, fingerprint), False
    with locked([store]):
        with unless_damaged():
            is_ours = can_resume(fingerprint) and attributes(store.path) == owner
        if not is_ours:
            discard(store.path)
            with file_errors(output, "write"):
                write_group(store.path, owner)
        try:
            with work.in_use(lambda: None if _has_blocks(work) else discard(store.path)):
                yield work
        except CalispanError as error:
            if is_bad_input(error) and exists(store.path):
                error.add_note(
                    f"Finished blocks are kept for your next try, in {store.path.name} beside the "
                    "output. Delete that if you make none."
                )
            raise
        discard(store.path)


def _has_blocks(work: WorkStore) -> bool:
    """After a wrong flag or a missed bar, the next try can use hours of finished work."""
    return any(name.endswith(".npz") for name in files_under(work.folder))
