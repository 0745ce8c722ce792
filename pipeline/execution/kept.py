"""The store that `--runs` names. It keeps one job's recordings, for resuming and for reuse."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calispan.pipeline.execution.job import Fingerprint
from calispan.pipeline.execution.work_store import WorkStore, can_resume
from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output, PathArg, require_suffix
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import stream_of
from calispan.tasks.formats import zarr_io, zarr_store
from calispan.tasks.formats.zarr_io import attributes, write_group
from calispan.tasks.formats.zarr_writing import write_arrays
from calispan.tasks.storage.durable import flush_all
from calispan.tasks.storage.paths import as_path, delete, discard, files_under, names_in
from calispan.tasks.support.errors import CalispanError, file_errors

_LAYOUT = 1


@contextmanager
def open_kept(
    path: PathArg, command: str, fingerprint: Fingerprint, inputs: Iterable[Path]
) -> Iterator[WorkStore]:
    """Lock the store, and make it if it is new. Any other job's is refused, and left as it is."""
    require_suffix(path, (zarr_io.SUFFIX,), "recordings are kept in a Zarr store")
    if not can_resume(fingerprint):
        raise CalispanError(
            f"{path}: a later try could not know this data. Give it a fingerprint=."
        )
    store = Output(as_path(path))
    store.check_place(inputs)
    work = WorkStore(store, store.target / zarr_store.KEPT, fingerprint)
    with locked([store]):
        with file_errors(store.path, "write"):
            if not set(files_under(store.target)) - {"zarr.json.draft"}:
                owner = {"command": command, "layout": _LAYOUT, "fingerprint": dict(fingerprint)}
                zarr_store.mark(store.target, finished=False, kept_by=owner)
            elif reason := _why_foreign(work, command, attributes(store.target).get("kept_by")):
                raise CalispanError(
                    f"{store.path}: {reason}. It is left as it is. Give --runs a new name, or "
                    "delete that store."
                )
            write_group(work.folder, {})
        with work.in_use(lambda: None if _is_finished(work) else discard(store.target)):
            yield work


def finish_kept(work: WorkStore, runs: Runs | None = None) -> None:
    """With `runs`, it also becomes a run store that other commands read."""
    if not _is_finished(work) or (runs and not zarr_store.holds_runs(work.output.target)):
        with file_errors(work.output.path, "write"):
            target = work.output.target
            for name in set(names_in(target)) - {"zarr.json", zarr_store.KEPT}:
                delete(target / name)  # A killed try may have left arrays.
            found = write_arrays(stream_of(runs), target) if runs else {}
            flush_all(target)
            zarr_store.mark(target, **{**found, "finished": True})


def _is_finished(work: WorkStore) -> bool:
    return bool(attributes(work.output.target).get("finished"))


def _why_foreign(work: WorkStore, command: str, owner: Any) -> str:
    if not isinstance(owner, dict):
        return f"was not made by `calispan {command} --runs`"
    if owner.get("command") != command:
        return f"belongs to `calispan {owner.get('command')}`"
    if owner.get("layout") != _LAYOUT:
        return "was made by a later calispan"
    difference = work.difference(owner.get("fingerprint", {}))
    return difference and f"belongs to another job, which {difference}"
