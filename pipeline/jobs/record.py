"""The main job: record a dataset in parallel and publish the runs."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

from dask.typing import Key

from calispan.pipeline.execution.checkpoint import open_checkpoint
from calispan.pipeline.execution.local import run_locally
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.execution.schedulers import Local, Scheduler, open_scheduler
from calispan.pipeline.jobs.caveats import warn_about_model, warn_about_values
from calispan.pipeline.jobs.collecting import Collector
from calispan.pipeline.jobs.plan import Plan, plan
from calispan.pipeline.publishing.outputs import Output, job_inputs
from calispan.pipeline.publishing.publish import publish
from calispan.pipeline.publishing.results import (
    Paths,
    check_appendable,
    result_outputs,
    write_result,
)
from calispan.tasks.backends import ModelLike, load_model
from calispan.tasks.core.errors import log, plural
from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.formats.results import read_runs
from calispan.tasks.formats.saved_chunks import SavedChunks


def record(
    data: DataLike,
    model: ModelLike | None = None,
    outputs: Paths = (),
    *,
    histograms: bool = False,
    append: bool = False,
    overwrite: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> Runs:
    """Record each sample's (min, max) at every float input and operator output.

    Without a model, the dataset's own tensors are recorded. The new runs are returned, and
    written to each output in the format that its suffix picks. With a .zarr among the outputs,
    an interrupted job resumes. `histograms` also counts all values; of the formats, only the
    .zarr store keeps them. `scheduler` is "sync", "threads", "processes", a cluster's address or a
    Client; by default it is the current Client, if there is one.
    """
    targets = result_outputs(outputs, append, overwrite)
    model = None if model is None else load_model(model)
    dataset = open_dataset(data, model)
    for output in targets:
        output.check_place(job_inputs(dataset, model))
    with open_scheduler(scheduler, workers, dataset) as where:
        job = plan(
            dataset, model, histograms=histograms, chunk_size=chunk_size, workers=where.workers
        )
        if any(output.is_store for output in targets):
            runs = _record_resumably(job, targets, where, progress)
        else:
            _check_outputs(job, targets)
            runs = _run(job, where, progress)
            publish(targets, partial(write_result, runs))
    warn_about_values(runs)
    return runs


def _record_resumably(job: Plan, outputs: list[Output], where: Scheduler, progress: bool) -> Runs:
    with open_checkpoint(outputs, job.fingerprint) as checkpoint:
        if checkpoint.complete:
            log.info("An earlier try had already written every output.")
            checkpoint.finish()
            return take_rows(read_runs(checkpoint.store.path), slice(-len(job.dataset), None))
        pending = checkpoint.unpublished(outputs)
        _check_outputs(job, pending, checkpoint.store)
        checkpoint.begin(pending)
        with checkpoint.discarded_on_bad_input():
            runs = _run(job, where, progress, checkpoint.chunks)
        checkpoint.publish(pending, runs)
        return runs


def _check_outputs(job: Plan, outputs: Sequence[Output], own_store: Output | None = None) -> None:
    for output in outputs:
        if not own_store or output.target != own_store.target:
            output.check_finished()
        output.check_replaceable()
    check_appendable(outputs, cache(partial(_first_run, job)))


def _first_run(job: Plan) -> Runs:
    found: list[Runs] = []
    graph, rows_of = job.chunk_graph([range(1)], send_model=False)
    run_locally(graph, rows_of, lambda _, runs: found.append(runs), "sync", 1)
    return found[0]


def _run(job: Plan, where: Scheduler, progress: bool, saved: SavedChunks | None = None) -> Runs:
    warn_about_model(job)
    collector = Collector(job, saved)
    chunks = collector.missing()
    if collector.done:
        log.info(
            f"Resuming: {collector.done:,} of {plural(len(job.dataset), 'sample')} are saved, "
            f"{plural(len(chunks), 'chunk')} to do."
        )
    if not chunks:
        return collector.result()

    graph, rows_of = job.chunk_graph(chunks, not isinstance(where, Local), saved)
    shared = [*islice(job.dataset.source.paths(), 1), *([saved.folder] if saved else [])]
    shared += job.model.weight_files if job.model else ()
    with show_progress(progress, "Recording", len(job.dataset), collector.done) as advance:

        def receive(key: Key, part: Runs) -> None:
            collector.add(rows_of[key], part)
            advance(len(part))

        where.run(graph, rows_of, receive, shared)
    return collector.result()
