"""A job's Dask graph: one task per chunk, and a tree that merges their parts.

With a checkpoint, the same tasks pass their parts through its files instead of through Dask. A
task whose rows are saved already does nothing, so a worker's death costs only its running chunks.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from calispan.pipeline.execution.chunks import chunk_arguments, split
from calispan.pipeline.execution.job import Job
from calispan.tasks.backends import with_content
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import CalispanError

_MOST_WATCHED = 1000


class JobGraph:
    def __init__(
        self,
        job: Job[Any],
        send_files: bool,
        saved: SavedParts | None = None,
        done: Sequence[range] = (),
    ) -> None:
        """Without `send_files`, workers read the models that are in files themselves."""
        self._job, self._saved = job, saved
        # Saving is a side effect, so such tasks must never be taken for an earlier try's.
        self._token = job.identity if job.identity and not saved else uuid.uuid4().hex
        self.tasks: dict[Key, Any] = {}
        self.chunks: dict[Key, range] = {}
        """The rows that each chunk's task covers."""
        self._first_merges: dict[Key, Key] = {}

        missing = _missing(len(job.rows), done, job.chunk_size)
        self._arguments = dict(
            zip(missing, chunk_arguments(job.rows, missing, self.tasks), strict=True)
        )
        self._bench = TaskRef(f"workbench-{self._token}")
        loaded = [
            m if isinstance(m, ModelFiles) else with_content(m)
            for m in job.models
            if send_files or isinstance(m, ModelFiles)
        ]
        contents = {each.model.file_digest: each.content for each in loaded}
        self.tasks[self._bench.key] = Task(self._bench.key, _Shared.of, job.work, saved, contents)

        pieces = sorted([*done, *missing], key=lambda rows: rows.start)
        groups = _groups(pieces, job.merge_width) if job.merge else [[rows] for rows in pieces]
        if saved and job.most_merged:
            groups = list(_bounded(groups, job.merge_width, job.most_merged))
        self.last_parts = list(map(_span, groups))
        """The rows of the parts that are left for `Job.finish`."""
        inputs = List(*(ref for group in groups for ref in self._add(group, ())))
        self.root: Key = f"finish-{self._token}"
        self.tasks[self.root] = Task(self.root, len if saved else job.finish, inputs)

    def milestones(self, chunks: Collection[Key]) -> dict[Key, list[Key]]:
        """The tasks to watch, each with those of the chunks that are done once it is.

        Hearing of a task costs a cluster a third of what running it does. So where there are many
        chunks, their merges are watched instead.
        """
        merges = self._first_merges if len(chunks) > _MOST_WATCHED else {}
        found = defaultdict(list)
        for key in chunks:
            found[merges.get(key, key)].append(key)
        return found

    def _add(self, pieces: Sequence[range], enclosing: tuple[range, ...]) -> list[TaskRef]:
        """Add the task that gives these pieces as one part, unless that is saved already."""
        job, saved, rows = self._job, self._saved, _span(pieces)
        enclosing = (rows, *enclosing)
        key: Key
        if job.merge and len(pieces) > 1:
            key = (f"merge-{self._token}", rows.start, rows.stop)
            groups = _groups(pieces, job.merge_width)
            inputs = List(*(ref for group in groups for ref in self._add(group, enclosing)))
            self._first_merges |= {ref.key: key for ref in inputs.args if ref.key in self.chunks}
            if saved:
                parts = tuple(map(_span, groups))
                task = Task(key, _merge_saved, saved, enclosing, job.merge, parts, inputs)
            else:
                task = Task(key, job.merge, inputs)
        elif rows in self._arguments:
            key = (f"{job.name}-{self._token}", rows.start, rows.stop)
            task = Task(key, _work, self._bench, enclosing, self._arguments[rows])
            self.chunks[key] = rows
        else:
            return []
        self.tasks[key] = task
        return [TaskRef(key)]


class _Shared(NamedTuple):
    """What every chunk's task needs. As one node, it goes to each worker only once."""

    work: Callable[[Workbench, range, Any], Arrays]
    saved: SavedParts | None
    bench: Workbench

    @classmethod
    def of(cls, work: Any, saved: SavedParts | None, contents: Mapping[str, bytes]) -> "_Shared":
        return cls(work, saved, Workbench(contents))


def _work(shared: _Shared, enclosing: Sequence[range], chunk: Any) -> Arrays | None:
    (work, saved, bench), rows = shared, enclosing[0]
    if saved and any(map(saved.has, enclosing)):
        return None
    try:
        part = work(bench, rows, chunk)
    except CalispanError as error:
        error.row = rows.start
        raise
    if not saved:
        return part
    saved.save(rows, part)
    return None


def _merge_saved(
    saved: SavedParts,
    enclosing: Sequence[range],
    merge: Callable[[Iterable[Arrays]], Arrays],
    parts: Sequence[range],
    _finished: object,
) -> None:
    if not any(map(saved.has, enclosing)):
        saved.save(enclosing[0], merge(map(saved.load, parts)))
    saved.drop(parts)


def _missing(count: int, done: Sequence[range], size: int) -> list[range]:
    gaps = zip([0, *(x.stop for x in done)], [*(x.start for x in done), count], strict=True)
    return [rows for gap in gaps for rows in split(range(*gap), size)]


def _groups(pieces: Sequence[range], width: int) -> list[Sequence[range]]:
    size = 1
    while size * width < len(pieces):
        size *= width
    return [pieces[start : start + size] for start in range(0, len(pieces), size)]


def _bounded(groups: Iterable[Sequence[range]], width: int, most: int) -> Iterator[Sequence[range]]:
    for group in groups:
        if len(group) > 1 and len(_span(group)) > most:
            yield from _bounded(_groups(group, width), width, most)
        else:
            yield group


def _span(pieces: Sequence[range]) -> range:
    return range(pieces[0].start, pieces[-1].stop)
