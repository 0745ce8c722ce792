"""Keep a job's work in a hidden folder beside its one output, so that the same command resumes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from calispan.pipeline.execution.job import (
    Fingerprint,
    can_resume,
    is_bad_input,
    job_token,
    note_resumable,
)
from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output
from calispan.pipeline.publishing.publish import commit, seal
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.storage.paths import discard, is_file, is_folder, is_remote, make_folder, stamp
from calispan.tasks.support.errors import file_errors, log
from calispan.tasks.support.interrupts import interrupts_deferred

_LAYOUT = "1"


@dataclass(frozen=True)
class Draft:
    output: Output
    folder: Path

    @property
    def path(self) -> Path:
        """Where the output is written."""
        return self.folder / "output"

    @property
    def parts(self) -> SavedParts:
        return SavedParts(self.folder / "parts", str(self.output.path))

    @property
    def published(self) -> bool:
        """Whether an earlier try put its output into place, and was killed tidying up."""
        marker, target = self.folder / "renaming", self.output.target
        with file_errors(self.output.path):
            return is_file(marker) and marker.read_text() == json.dumps(stamp(target))

    def publish(self, path: Path) -> None:
        with file_errors(self.output.path, "write"):
            self.output.check_replaceable()
            seal(self.output, path)
            if not is_remote(self.folder):
                (self.folder / "renaming").write_text(json.dumps(stamp(path)))
        with interrupts_deferred():
            commit(self.output, path)


@contextmanager
def open_draft(output: Output, fingerprint: Fingerprint) -> Iterator[Draft]:
    """Lock the output for the whole job. Another job's draft of it is thrown away."""
    drafts = output.beside("unfinished")
    # Named for the job, so that a dead job's workers cannot save into another's.
    draft = Draft(output, drafts / job_token({**fingerprint, "layout": _LAYOUT}))
    with locked([output]):
        with file_errors(output.path, "write"):
            if draft.published:
                log.info(f"{output.path} was already written by an earlier try.")
            else:
                output.check_finished()
                output.check_replaceable()
            if not is_folder(draft.folder):
                discard(drafts)
                make_folder(draft.folder)
        try:
            yield draft
        except BaseException as error:
            if is_bad_input(error):
                discard(drafts)
            elif can_resume(fingerprint):
                note_resumable(error, f"beside {output.path}")
            raise
        discard(drafts)
