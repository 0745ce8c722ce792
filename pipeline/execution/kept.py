"""The store that `--runs` names. It keeps one job's recordings, for resuming and for reuse."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calispan.pipeline.execution.job import (
    Fingerprint,
    differences,
    is_bad_input,
    job_token,
    note_resumable,
)
from calispan.pipeline.publishing.outputs import Output, PathArg, require_suffix
from calispan.pipeline.publishing.publish import flush_all, locked, remove
from calispan.tasks.core.errors import CalispanError, file_errors
from calispan.tasks.core.runs import Runs
from calispan.tasks.formats import zarr_io, zarr_store
from calispan.tasks.formats.saved_parts import SavedParts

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
        return bool(zarr_store.attributes(self._store.target).get("finished"))

    def parts(self, name: str) -> SavedParts:
        folder = self._store.target / zarr_store.KEPT / f"{name}-{self._token}"
        return SavedParts(folder, str(self._store.path))

    def finish(self, runs: Runs | None = None) -> None:
        """With `runs`, it also becomes a run store that other commands read."""
        import zarr

        if not self.finished:
            with file_errors(self._store.path, "write"):
                group = zarr.open_group(self._store.target, mode="a")
                for path in self._store.target.iterdir():  # A killed try may have left arrays.
                    if path.name not in ("zarr.json", zarr_store.KEPT):
                        remove(path)
                found = zarr_store.write_arrays(runs, group) if runs else {}
                flush_all(self._store.target)
                group.attrs.update({**found, "finished": True})

    def claim(self) -> None:
        import zarr

        store = self._store
        if store.target.exists() and any(store.target.iterdir()):
            if reason := self._foreign(zarr_store.attributes(store.target).get("kept_by")):
                raise CalispanError(
                    f"{store.path}: {reason}. Give --runs a new name, or delete that store."
                )
            return
        with file_errors(store.path, "write"):
            shell = store.beside("staged")
            remove(shell)
            zarr_store.mark(shell, finished=False)
            zarr.open_group(shell, mode="a").attrs["kept_by"] = self._owner
            zarr_store.make_work_folder(shell / zarr_store.KEPT)
            flush_all(shell)
            remove(store.target)
            shell.replace(store.target)

    def _foreign(self, owner: Any) -> str:
        ours = self._owner
        if not isinstance(owner, dict):
            return f"was not made by `calispan {ours['command']} --runs`"
        if owner.get("command") != ours["command"]:
            return f"belongs to `calispan {owner.get('command')}`"
        if owner.get("layout") != _LAYOUT:
            return "was made by a later calispan"
        parts = differences(ours["fingerprint"], owner.get("fingerprint", {}))
        return f"belongs to another job, which differs in its {parts}" if parts else ""


@contextmanager
def open_kept(
    path: PathArg, command: str, fingerprint: Fingerprint, inputs: Iterable[Path]
) -> Iterator[Kept]:
    """Lock the store, and make it if it is new. Any other job's is refused, and left as it is."""
    require_suffix(path, (zarr_io.SUFFIX,), "recordings are kept in a Zarr store")
    store = Output(Path(path))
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
                remove(store.target)
            raise
