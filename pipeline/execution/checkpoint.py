"""Keep a recording's state in its run store, so that it resumes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from calispan.pipeline.execution.job import (
    Fingerprint,
    can_resume,
    differences,
    is_bad_input,
    job_token,
    note_resumable,
    token_of,
    too_weak,
)
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.formats import version_1_chunks, zarr_store
from calispan.tasks.formats.saved_parts import SavedParts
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
        self.store = store
        self._folder = store.target / UNFINISHED
        self._token = job_token(fingerprint)
        # Named for the job, so that a dead job's workers cannot save into another's.
        self.parts = SavedParts(self._folder / f"parts-{self._token}", str(store.path))
        self._state = _State(dict(fingerprint), layout=_LAYOUT)
        earlier = self._load()
        self.resuming = earlier is not None and earlier.fingerprint == fingerprint
        self.started = self.resuming
        if earlier and self.resuming:
            self._state = earlier
        elif earlier and not store.overwrite and self._is_worth_keeping(earlier):
            why = too_weak(fingerprint, earlier.fingerprint) or (
                f"differs in its {differences(fingerprint, earlier.fingerprint)}"
            )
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
            names = {str(output.target), self._name(output)}
            renamed = any(
                state.renaming[x] != stamp(output.target) for x in names & {*state.renaming}
            )
            if (renamed or names & {*state.published}) and output.occupied:
                state.published = sorted({*state.published, self._name(output)})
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
        state.appending = [self._name(output) for output in outputs if output.append]
        state.forcing = [self._name(output) for output in outputs if output.force]
        state.overwriting = [self._name(output) for output in outputs if output.overwrite]
        state.renaming = {}
        with file_errors(self.store.path, "write"):
            if not any(files_under(target)):
                zarr_store.mark(target, finished=False)
            if not self.resuming:
                remove(self._folder)
            self.started = True
            make_folder(self.parts.folder)
            if state.layout == 1:
                chunks = self._folder / f"chunks-{self._token}"
                version_1_chunks.migrate(chunks, self.parts, bool(state.fingerprint["options"]))
                state.layout = _LAYOUT
            _save(state, self._folder)
            if zarr_store.is_run_store(target):
                zarr_store.mark(target, finished=False)

    def finish(self) -> None:
        with file_errors(self.store.path, "write"):
            remove(self._folder)

    @contextmanager
    def discarded_on_bad_input(self) -> Iterator[None]:
        """Put the store back as it was."""
        try:
            yield
        except CalispanError as error:
            if is_bad_input(error):
                self.started = False
                discard(self._folder)
                if zarr_store.holds_runs(self.store.target):
                    zarr_store.mark(self.store.target, finished=True)
                elif zarr_store.is_run_store(self.store.target):
                    discard(self.store.target)
            raise

    def _name(self, output: Output) -> str:
        """A store that is passed on should not tell where it lay."""
        return token_of(str(output.target))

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


@contextmanager
def open_checkpoint(store: Output, fingerprint: Fingerprint) -> Iterator[Checkpoint]:
    """The store must be locked."""
    checkpoint = Checkpoint(store, fingerprint)
    try:
        yield checkpoint
    except BaseException as error:
        if checkpoint.started and can_resume(fingerprint):
            note_resumable(error, f"in {store.path}")
        raise
    checkpoint.finish()


def _save(state: _State, folder: Path) -> None:
    write_group(folder, {})  # xarray passes an empty group over.
    write_whole(folder / _STATE, json.dumps(asdict(state), indent=1).encode())
