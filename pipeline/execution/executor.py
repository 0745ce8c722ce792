"""Run a job on any scheduler, with progress and, given a place to save its parts, resuming."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from calispan.pipeline.execution.graph import JobGraph
from calispan.pipeline.execution.job import Job, Result, is_bad_input
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.formats.zarr_writing import Spread
from calispan.tasks.storage.paths import is_remote
from calispan.tasks.support.errors import (
    CalispanError,
    InterruptedJobError,
    log,
    plural,
)
from calispan.tasks.support.interrupts import check_not_interrupted
from calispan.tasks.support.threads import in_threads

_MORE_TRIES = 3


def execute(
    job: Job[Result], where: Scheduler, progress: bool = False, saved: SavedParts | None = None
) -> Result:
    def once() -> Result:
        found: Any = _try(job, where, progress, saved)
        result: Result = job.finish(map(saved.load, found)) if saved else found
        return result

    return _retried(once)


def execute_into(job: Job[Any], where: Scheduler, progress: bool, saved: SavedParts) -> list[range]:
    """Leave the parts where they are saved, and give the rows of each."""
    return _retried(lambda: list(_try(job, where, progress, saved)))


def spread_over(where: Scheduler) -> Spread:
    """A cluster's workers write a store's chunks, so that its table never passes the client."""

    def spread(work: Callable[[range], None], blocks: Sequence[range]) -> None:
        job = Job("store", "Writing", blocks, 1, partial(_do, work), None, list, unit="chunks")
        execute(job, where)

    return spread if where.is_remote else in_threads


def _do(work: Callable[[range], None], _bench: object, _rows: range, chunk: Any) -> Arrays:
    for rows in chunk:
        work(rows)
    return {}


def _retried(attempt: Callable[[], Result]) -> Result:
    for _ in range(_MORE_TRIES):
        try:
            return attempt()
        except InterruptedJobError as error:
            log.info(f"{error} Trying again.")
    return attempt()


def _try(job: Job[Any], where: Scheduler, progress: bool, saved: SavedParts | None) -> Any:
    """The job's result or, with `saved`, the rows of its parts."""
    check_not_interrupted()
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
        return done

    shared = [
        x for x in (*job.shared_paths(), *([saved.folder] if saved else [])) if not is_remote(x)
    ]
    with show_progress(progress, job.activity, count, skipped, job.unit) as advance:

        def finished(key: Key) -> None:
            check_not_interrupted()
            if key in waiting:
                advance(len(waiting.pop(key)))

        def compute(root: Key) -> Any:
            if not where.is_remote or root != graph.root:
                return where.compute(job, graph.tasks, root, list(waiting), finished, shared)
            watched = graph.milestones(waiting)

            def reached(key: Key) -> None:
                for chunk in watched[key]:
                    finished(chunk)

            return where.compute(job, graph.tasks, root, list(watched), reached, shared)

        try:
            result = compute(graph.root)
        except CalispanError as error:
            first = _earliest(error, graph, waiting, compute)
            raise first from first.__cause__
    return graph.last_parts if saved else result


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
