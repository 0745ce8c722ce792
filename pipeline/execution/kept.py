"""The store that `--runs` names. It keeps one job's recordings, for resuming and for reuse."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calispan.pipeline.execution.job import (
    Fingerprint,
    can_resume,
    differences,
    is_bad_input,
    job_token,
    note_resumable,
    too_weak,
)
from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output, PathArg, require_suffix
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import stream_of
from calispan.tasks.formats import zarr_io, zarr_store
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.formats.zarr_io import attributes, write_group
from calispan.tasks.formats.zarr_writing import write_arrays
from calispan.tasks.storage.durable import flush_all
from calispan.tasks.storage.paths import as_path, delete, discard, files_under, names_in
from calispan.tasks.support.errors import CalispanError, file_errors

_LAYOUT = 1


class Kept:
    def __init__(self, store: Output, command: str, fingerprint: Fingerprint) -> None:
        self._store = store
        self._owner: dict[str, Any] = {
            "command": command,
            "layout": _LAYOUT,
            "fingerprint": dict(fingerprint),
        }
        self._token = job_token(fingerprint)

    @property
    def finished(self) -> bool:
        return bool(attributes(self._store.target).get("finished"))

    def parts(self, name: str) -> SavedParts:
        folder = self._store.target / zarr_store.KEPT / f"{name}-{self._token}"
        return SavedParts(folder, str(self._store.path))

    def finish(self, runs: Runs | None = None) -> None:
        """With `runs`, it also becomes a run store that other commands read."""
        target = self._store.target
        if not self.finished:
            with file_errors(self._store.path, "write"):
                # A killed try may have left arrays.
                for name in set(names_in(target)) - {"zarr.json", zarr_store.KEPT}:
                    delete(target / name)
                found = write_arrays(stream_of(runs), target) if runs else {}
                flush_all(target)
                zarr_store.mark(target, **{**found, "finished": True})

    def claim(self) -> None:
        store = self._store
        with file_errors(store.path, "write"):
            if set(files_under(store.target)) - {"zarr.json.draft"}:
                owner = attributes(store.target).get("kept_by")
                if reason := self._foreign(owner):
                    raise CalispanError(
                        f"{store.path}: {reason}. Give --runs a new name, or delete that store."
                    )
            else:
                zarr_store.mark(store.target, finished=False, kept_by=self._owner)
            write_group(store.target / zarr_store.KEPT, {})

    def _foreign(self, owner: Any) -> str:
        ours = self._owner
        if not isinstance(owner, dict):
            return f"was not made by `calispan {ours['command']} --runs`"
        if owner.get("command") != ours["command"]:
            return f"belongs to `calispan {owner.get('command')}`"
        if owner.get("layout") != _LAYOUT:
            return "was made by a later calispan"
        if why := too_weak(ours["fingerprint"], owner.get("fingerprint", {})):
            return f"{why}. It can still be read, and is left as it is"
        parts = differences(ours["fingerprint"], owner.get("fingerprint", {}))
        return f"belongs to another job, which differs in its {parts}" if parts else ""


@contextmanager
def open_kept(
    path: PathArg, command: str, fingerprint: Fingerprint, inputs: Iterable[Path]
) -> Iterator[Kept]:
    """Lock the store, and make it if it is new. Any other job's is refused, and left as it is."""
    require_suffix(path, (zarr_io.SUFFIX,), "recordings are kept in a Zarr store")
    if not can_resume(fingerprint):
        raise CalispanError(
            f"{path}: a later try could not know this data. Give it a fingerprint=."
        )
    store = Output(as_path(path))
    store.check_place(inputs)
    with locked([store]):
        kept = Kept(store, command, fingerprint)
        kept.claim()
        try:
            yield kept
        except BaseException as error:
            if not is_bad_input(error):
                note_resumable(error, f"in {store.path}")
            elif not kept.finished:
                discard(store.target)
            raise
