"""Run a job on any scheduler, with progress and, given a place to save its parts, resuming."""

from collections.abc import Callable
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from calispan.pipeline.execution.graph import JobGraph
from calispan.pipeline.execution.job import Job, Result, is_bad_input
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.core.errors import (
    CalispanError,
    InterruptedJobError,
    log,
    plural,
)
from calispan.tasks.formats.saved_parts import SavedParts

_MORE_TRIES = 3


def execute(
    job: Job[Result], where: Scheduler, progress: bool = False, saved: SavedParts | None = None
) -> Result:
    for _ in range(_MORE_TRIES):
        try:
            return _try(job, where, progress, saved)
        except InterruptedJobError as error:
            log.info(f"{error} Trying again.")
    return _try(job, where, progress, saved)


def _try(job: Job[Result], where: Scheduler, progress: bool, saved: SavedParts | None) -> Result:
    count = len(job.rows)
    done = saved.settle(count) if saved else []
    graph = JobGraph(job, where.is_remote, saved, done)
    waiting, skipped = dict(graph.chunks), sum(map(len, done))
    if done:
        log.info(
            f"Resuming: {skipped:,} of {count:,} {job.unit} are saved, "
            f"{plural(len(waiting), 'chunk')} to do."
        )
    if saved and not waiting:
        return job.finish(map(saved.load, done))

    shared = [*job.shared_paths(), *([saved.folder] if saved else [])]
    with show_progress(progress, job.activity, count, skipped, job.unit) as advance:

        def finished(key: Key) -> None:
            if key in waiting:
                advance(len(waiting.pop(key)))

        def compute(root: Key) -> Any:
            return where.compute(job, graph.tasks, root, list(waiting), finished, shared)

        try:
            result: Result = compute(graph.root)
        except CalispanError as error:
            first = _earliest(error, graph, waiting, compute)
            raise first from first.__cause__
    return job.finish(map(saved.load, graph.last_parts)) if saved else result


def _earliest(
    error: CalispanError, graph: JobGraph, waiting: dict[Key, range], compute: Callable[[Key], Any]
) -> CalispanError:
    """Chunks run in any order, but the bad sample that is named should be the first one."""
    while is_bad_input(error):
        for key in [key for key, rows in waiting.items() if rows.start >= error.row]:
            del waiting[key]
        if not waiting:
            break
        root = (f"check-{graph.root}", error.row)
        graph.tasks[root] = Task(root, len, List(*map(TaskRef, waiting)))
        try:
            compute(root)
            break
        except CalispanError as earlier:
            error = earlier
    return error
