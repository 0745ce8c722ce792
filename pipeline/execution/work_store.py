"""WorkStore: the folder that keeps a job's finished work, so that the same command resumes.

`checkpoint.py` opens one inside a run store, `drafts.py` beside an output, and `kept.py` in the
store that `--runs` names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from calispan.pipeline.execution.job import Fingerprint, is_bad_input, job_token
from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.datasets.source import BY_CONTENT, UNKNOWN_DATA, WEAK_DATA
from calispan.tasks.formats.saved_parts import SavedParts


@dataclass(frozen=True)
class WorkStore:
    output: Output
    """What the user named. The job holds its lock."""
    folder: Path
    fingerprint: Fingerprint

    def place(self, name: str) -> Path:
        """Named for the job, so that a dead job's workers cannot save into another's."""
        return self.folder / f"{name}-{job_token(self.fingerprint)}"

    def parts(self, name: str = "parts") -> SavedParts:
        return SavedParts(self.place(name), str(self.output.path))

    def difference(self, stored: Fingerprint) -> str:
        """Why work with that fingerprint is not this job's, or ""."""
        ours = self.fingerprint
        if ours["data"].startswith(BY_CONTENT) and WEAK_DATA.fullmatch(stored.get("data", "")):
            return "may be from an earlier calispan, which could not tell for sure what data it had"
        keys = [key for key in {**ours, **stored} if stored.get(key) != ours.get(key)]
        return f"differs in its {' and '.join(keys)}" if keys else ""

    @contextmanager
    def in_use(self, undo: Callable[[], object] | None = None) -> Iterator[None]:
        """Bad input calls `undo`, if there is one. Any other failure says how to resume."""
        try:
            yield
        except BaseException as error:
            if undo and is_bad_input(error):
                undo()
            elif can_resume(self.fingerprint):
                word = "in" if self.output.target in self.folder.parents else "beside"
                error.add_note(
                    f"Finished chunks are saved {word} {self.output.path}. "
                    "Run the same command again to resume."
                )
            raise


def can_resume(fingerprint: Fingerprint) -> bool:
    return not fingerprint.get("data", "").startswith(UNKNOWN_DATA)
