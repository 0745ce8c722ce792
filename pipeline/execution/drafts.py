"""Keep a job's work in a hidden folder beside its one output."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from calispan.pipeline.execution.job import Fingerprint
from calispan.pipeline.execution.work_store import WorkStore
from calispan.pipeline.publishing.locks import locked
from calispan.pipeline.publishing.outputs import Output
from calispan.pipeline.publishing.publish import commit, seal
from calispan.tasks.storage.paths import discard, is_file, is_remote, make_folder, names_in, stamp
from calispan.tasks.support.errors import file_errors, log
from calispan.tasks.support.interrupts import interrupts_deferred


@contextmanager
def open_draft(output: Output, fingerprint: Fingerprint) -> Iterator[WorkStore | None]:
    """None if an earlier try has put the output in place. Another job's draft is thrown away."""
    work = WorkStore(output, output.beside("unfinished"), fingerprint)
    marker = work.place("renaming")
    with locked([output]):
        with file_errors(output.path, "write"):
            if done := is_file(marker) and marker.read_text() == json.dumps(stamp(output.target)):
                log.info(f"{output.path} was already written by an earlier try.")
            else:
                output.check_finished()
                output.check_replaceable()
            if work.parts().folder.name not in names_in(work.folder):
                discard(work.folder)
                make_folder(work.parts().folder)
        with work.in_use(partial(discard, work.folder)):
            yield None if done else work
        discard(work.folder)


def publish_draft(work: WorkStore, path: Path) -> None:
    with file_errors(work.output.path, "write"):
        work.output.check_replaceable()
        seal(work.output, path)
        if not is_remote(work.folder):
            work.place("renaming").write_text(json.dumps(stamp(path)))
    with interrupts_deferred():
        commit(work.output, path)
