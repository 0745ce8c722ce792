"""The main job: record a dataset in parallel and publish the runs."""

from functools import cache, partial

from dask.typing import Key

from calispan.pipeline.findings import report_model, report_values
from calispan.pipeline.outputs import job_inputs
from calispan.pipeline.planning import Plan, plan
from calispan.pipeline.progress import show_progress
from calispan.pipeline.publish import publish
from calispan.pipeline.results import Paths, check_appendable, result_outputs, write_result
from calispan.pipeline.schedulers import count_workers, run_locally
from calispan.tasks.datasets import DataLike
from calispan.tasks.record import unrecorded
from calispan.tasks.runs import Runs, put_rows
from calispan.tasks.runtimes import ModelLike

# Reading many small samples holds h5py's lock, so processes repay their start-up.
_PROCESSES_FROM_SAMPLES = 30_000
_SMALL_SAMPLE_BYTES = 64 * 1024


def record(
    data: DataLike,
    model: ModelLike | None = None,
    outputs: Paths = (),
    *,
    append: bool = False,
    overwrite: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Runs:
    """Record each sample's (min, max) at every float input and operator output.

    Without a model, the dataset's own tensors are recorded. The new runs are returned, and
    written to each output in the format that its suffix picks.
    """
    targets = result_outputs(outputs, append, overwrite)
    job = plan(data, model, chunk_size=chunk_size, workers=workers)
    for output in targets:
        output.check(job_inputs(job.dataset, job.model))
    check_appendable(targets, cache(partial(_first_run, job)))
    report_model(job)

    runs = unrecorded(job.dataset, job.model)
    graph, rows_of = job.chunk_graph(job.chunks, send_model=False)
    with show_progress(progress, "Recording", len(runs)) as advance:

        def receive(key: Key, part: Runs) -> None:
            put_rows(runs, rows_of[key].start, part)
            advance(len(part))

        run_locally(graph, rows_of, receive, scheduler or _choose(job), count_workers(workers))
    publish(targets, partial(write_result, runs))
    report_values(runs)
    return runs


def _first_run(job: Plan) -> Runs:
    found: list[Runs] = []
    graph, rows_of = job.chunk_graph([range(1)], send_model=False)
    run_locally(graph, rows_of, lambda _, runs: found.append(runs), "sync", 1)
    return found[0]


def _choose(job: Plan) -> str:
    small = job.dataset.sample_bytes < _SMALL_SAMPLE_BYTES
    return "processes" if small and len(job.dataset) >= _PROCESSES_FROM_SAMPLES else "threads"
