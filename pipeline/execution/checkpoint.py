"""Keep a recording's state in its run store, so that it resumes and publishes each output once."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from calispan.pipeline.execution.job import (
    Fingerprint,
    differences,
    is_bad_input,
    job_token,
    note_resumable,
)
from calispan.pipeline.publishing.outputs import Output
from calispan.pipeline.publishing.publish import commit, locked, remove, stage, stamp
from calispan.pipeline.publishing.results import write_result
from calispan.tasks.core.errors import CalispanError, file_errors, log
from calispan.tasks.core.runs import Runs
from calispan.tasks.formats import version_1_chunks, zarr_store
from calispan.tasks.formats.flushing import flush
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.formats.zarr_store import UNFINISHED

_STATE, _LAYOUT = "job.json", 2


@dataclass
class _State:
    """What job.json holds. Outputs are named by their absolute paths."""

    fingerprint: dict[str, str]
    appending: list[str] = field(default_factory=list)
    overwriting: list[str] = field(default_factory=list)
    renaming: dict[str, list[int]] = field(default_factory=dict)
    """Outputs that are staged and about to be renamed, each with its stamp from before."""
    published: list[str] = field(default_factory=list)
    complete: bool = False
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
        elif earlier and not earlier.complete and not store.overwrite:
            parts = differences(fingerprint, earlier.fingerprint)
            raise CalispanError(
                f"{store.path}: holds another job's unfinished work, which differs in its "
                f"{parts}. Finish that job, or use --overwrite to replace the "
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
            name = str(output.target)
            gone = name in state.renaming and not self._staged(output).exists()
            renamed = gone and state.renaming[name] != stamp(output.target)
            if (renamed or name in state.published) and output.target.exists():
                state.published = sorted({*state.published, name})
                log.info(f"{output.path} was already written by an earlier try.")
                continue
            # If any try asked to append, nothing that the output held is lost.
            append = output.append or name in state.appending
            overwrite = not append and (output.overwrite or name in state.overwriting)
            pending.append(replace(output, append=append, overwrite=overwrite))
        return pending

    def begin(self, outputs: Sequence[Output]) -> None:
        state, target = self._state, self.store.target
        state.appending = [str(output.target) for output in outputs if output.append]
        state.overwriting = [str(output.target) for output in outputs if output.overwrite]
        state.renaming = {}
        with file_errors(self.store.path, "write"):
            if not target.exists() or not any(target.iterdir()):
                shell = self._staged(self.store)
                remove(shell)
                zarr_store.mark(shell, finished=False)
                remove(target)
                shell.replace(target)
            if not self.resuming:
                remove(self._folder)
            self.started = True
            self.parts.folder.mkdir(parents=True, exist_ok=True)
            if state.layout == 1:
                chunks = self._folder / f"chunks-{self._token}"
                version_1_chunks.migrate(chunks, self.parts, bool(state.fingerprint["options"]))
                state.layout = _LAYOUT
            _save(state, self._folder)
            if zarr_store.is_run_store(target):
                zarr_store.mark(target, finished=False)

    def publish(self, outputs: Sequence[Output], runs: Runs) -> None:
        # The store goes last, as it holds the record of what has been done.
        ordered = sorted(outputs, key=lambda output: output.target == self.store.target)
        staged = {output: self._staged(output) for output in ordered}
        with locked([output for output in outputs if not output.is_store]):
            try:
                for output, path in staged.items():
                    stage(output, path, partial(write_result, runs))
                with file_errors(self.store.path, "write"):
                    _save(
                        replace(self._state, complete=True), self._staged(self.store) / UNFINISHED
                    )
                    self._state.renaming = {str(o.target): stamp(o.target) for o in ordered[:-1]}
                    _save(self._state, self._folder)
            except BaseException:
                for path in staged.values():
                    remove(path)
                raise
            commit(staged)
        self.finish()

    def finish(self) -> None:
        remove(self.store.beside("replaced"))
        remove(self._folder)

    @contextmanager
    def discarded_on_bad_input(self) -> Iterator[None]:
        """Put the store back as it was."""
        try:
            yield
        except CalispanError as error:
            if is_bad_input(error):
                self.started = False
                remove(self._folder)
                if zarr_store.holds_runs(self.store.target):
                    zarr_store.mark(self.store.target, finished=True)
                elif zarr_store.is_run_store(self.store.target):
                    remove(self.store.target)
            raise

    def _staged(self, output: Output) -> Path:
        return output.beside(f"{self._token}.staged")

    def _load(self) -> _State | None:
        path = self._folder / _STATE
        with file_errors(path):
            try:
                return _State(**json.loads(path.read_bytes())) if path.exists() else None
            except (ValueError, TypeError) as error:
                if self.store.overwrite:
                    return None
                raise CalispanError(f"{path}: is damaged. Delete its folder.") from error


@contextmanager
def open_checkpoint(outputs: Sequence[Output], fingerprint: Fingerprint) -> Iterator[Checkpoint]:
    """Lock the stores among `outputs` for the whole job, and keep its state in the first."""
    stores = [output for output in outputs if output.is_store]
    with locked(stores):
        checkpoint = Checkpoint(stores[0], fingerprint)
        try:
            yield checkpoint
            if checkpoint.resuming:
                with locked([output for output in outputs if not output.is_store]):
                    pass  # Taking and releasing them removes the lock files of a killed try.
        except BaseException as error:
            if checkpoint.started:
                note_resumable(error, f"in {stores[0].path}")
            raise


def _save(state: _State, folder: Path) -> None:
    zarr_store.make_work_folder(folder)
    draft = folder / f".{_STATE}"
    draft.write_text(json.dumps(asdict(state), indent=1))
    flush(draft)
    draft.replace(folder / _STATE)
