"""Keep a recording's state in its run store, so that it resumes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from calispan.pipeline.execution.job import Fingerprint, token_of
from calispan.pipeline.execution.work_store import WorkStore, can_resume
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.formats import version_1_chunks, zarr_store
from calispan.tasks.formats.zarr_io import attributes, write_group
from calispan.tasks.formats.zarr_store import UNFINISHED
from calispan.tasks.storage.durable import remove, write_whole
from calispan.tasks.storage.paths import discard, files_under, is_file, make_folder, stamp
from calispan.tasks.support.errors import CalispanError, file_errors, log

_STATE, _LAYOUT = "job.json", 2


@dataclass
class _State:
    """What job.json holds. Outputs go by a token of their path or, in older stores, by the path."""

    fingerprint: dict[str, str]
    appending: list[str] = field(default_factory=list)
    forcing: list[str] = field(default_factory=list)
    overwriting: list[str] = field(default_factory=list)
    renaming: dict[str, list[int]] = field(default_factory=dict)
    published: list[str] = field(default_factory=list)
    complete: bool = False
    """These three come from older stores, which noted here what receipts note now."""
    layout: int = 1
    """How finished chunks are saved."""


class Checkpoint:
    """The folder `unfinished` of a run store, while this job holds the store's lock."""

    def __init__(self, store: Output, fingerprint: Fingerprint) -> None:
        self.store, self._folder = store, store.target / UNFINISHED
        self.work = WorkStore(store, self._folder, fingerprint)
        self._state, earlier = _State(dict(fingerprint), layout=_LAYOUT), self._load()
        self.resuming = earlier is not None and earlier.fingerprint == fingerprint
        if earlier and self.resuming:
            self._state = earlier
        elif earlier and not store.overwrite and self._is_worth_keeping(earlier):
            why = self.work.difference(earlier.fingerprint)
            raise CalispanError(
                f"{store.path}: holds another job's unfinished work, which {why}. It is left as "
                "it is. Finish that job, or use --overwrite to replace the "
                f"store, or delete {store.path / UNFINISHED} to drop just that work."
            )

    @property
    def complete(self) -> bool:
        """Whether an earlier try published everything, and was killed while tidying up."""
        return self._state.complete

    def unpublished(self, outputs: Sequence[Output]) -> list[Output]:
        """The outputs still to write, each allowed what an earlier try was allowed."""
        state, pending = self._state, []
        for output in outputs:
            names = {str(output.target), _name(output)}
            renamed = any(
                state.renaming[x] != stamp(output.target) for x in names & {*state.renaming}
            )
            if (renamed or names & {*state.published}) and output.occupied:
                state.published = sorted({*state.published, _name(output)})
                log.info(f"{output.path} was already written by an earlier try.")
                continue
            # If any try asked to append, nothing that the output held is lost.
            append = output.append or not names.isdisjoint(state.appending)
            overwrite = not append and (output.overwrite or not names.isdisjoint(state.overwriting))
            force = output.force or not names.isdisjoint(state.forcing)
            pending.append(replace(output, append=append, overwrite=overwrite, force=force))
        return pending

    def begin(self, outputs: Sequence[Output]) -> None:
        state, target = self._state, self.store.target
        state.appending = [_name(output) for output in outputs if output.append]
        state.forcing = [_name(output) for output in outputs if output.force]
        state.overwriting = [_name(output) for output in outputs if output.overwrite]
        state.renaming = {}
        with file_errors(self.store.path, "write"):
            if not any(files_under(target)):
                zarr_store.mark(target, finished=False)
            if not self.resuming:
                remove(self._folder)
            make_folder((parts := self.work.parts()).folder)
            if state.layout == 1:
                chunks = self.work.place("chunks")
                version_1_chunks.migrate(chunks, parts, bool(state.fingerprint["options"]))
                state.layout = _LAYOUT
            write_group(self._folder, {})  # xarray passes an empty group over.
            write_whole(self._folder / _STATE, json.dumps(asdict(state), indent=1).encode())
            if zarr_store.is_run_store(target):
                zarr_store.mark(target, finished=False)

    def finish(self) -> None:
        with file_errors(self.store.path, "write"):
            remove(self._folder)

    def undo(self) -> None:
        """Put the store back as it was."""
        discard(self._folder)
        if zarr_store.holds_runs(self.store.target):
            zarr_store.mark(self.store.target, finished=True)
        elif zarr_store.is_run_store(self.store.target):
            discard(self.store.target)

    def _is_worth_keeping(self, earlier: _State) -> bool:
        published = earlier.complete or attributes(self.store.target).get("finished")
        return not published and can_resume(earlier.fingerprint)

    def _load(self) -> _State | None:
        path = self._folder / _STATE
        with file_errors(path):
            try:
                return _State(**json.loads(path.read_bytes())) if is_file(path) else None
            except (ValueError, TypeError) as error:
                if self.store.overwrite:
                    return None
                raise CalispanError(f"{path}: is damaged. Delete its folder.") from error


def _name(output: Output) -> str:
    """A store that is passed on should not tell where it lay."""
    return token_of(str(output.target))
