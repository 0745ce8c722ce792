"""The main job: record a dataset in parallel and publish the runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from calispan.pipeline.execution.checkpoint import open_checkpoint
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.local import Local
from calispan.pipeline.execution.schedulers import Scheduler, open_scheduler
from calispan.pipeline.jobs.caveats import warn_about_model, warn_about_subgraphs, warn_about_values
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
from calispan.tasks.core.errors import CalispanError, log
from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.formats.results import read_runs
from calispan.tasks.formats.saved_parts import SavedParts


def record(
    data: DataLike,
    model: ModelLike | None = None,
    outputs: Paths = (),
    *,
    signature: str | None = None,
    histograms: bool = False,
    per_channel: bool = False,
    append: bool = False,
    overwrite: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> Runs:
    """Record each sample's (min, max) at every float input and operator output.

    The new runs are returned. With a .zarr among the outputs, an interrupted job resumes.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: The float model. Without one, the dataset's own tensors are recorded.
        outputs: Files to write the runs to. Each one's suffix picks its format.
        signature: The entry point that the data feeds, if not the model's first subgraph.
        histograms: Also count all values. Of the formats, only a .zarr store keeps them.
        per_channel: Also keep each channel's minimum, maximum, mean and variance, likewise.
        append: Add the runs to existing outputs.
        overwrite: Replace existing outputs.
        chunk_size: Samples per task. By default it follows their size, and the workers.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client. By default,
            the one in Dask's configuration, or else the current Client, if there is one.
        progress: Show progress on standard error.
    """
    targets = result_outputs(outputs, append, overwrite)
    if signature and model is None:
        raise CalispanError("A signature is an entry point of a model. Give the model too.")
    model = None if model is None else load_model(model, signature=signature)
    dataset = open_dataset(data, model)
    for output in targets:
        output.check_place(job_inputs(dataset, model))
    with open_scheduler(scheduler, workers, use_current_client=True) as where:
        planned = plan(
            dataset,
            model,
            histograms=histograms,
            per_channel=per_channel,
            chunk_size=chunk_size,
            workers=where.workers,
        )
        if any(output.is_store for output in targets):
            runs = _record_resumably(planned, targets, where, progress)
        else:
            _check_outputs(planned, targets)
            runs = _run(planned, where, progress)
            publish(targets, partial(write_result, runs))
    warn_about_values(runs)
    warn_about_subgraphs(runs, model, "The tensors there are unobserved.")
    return runs


def _record_resumably(
    planned: Plan, outputs: list[Output], where: Scheduler, progress: bool
) -> Runs:
    with open_checkpoint(outputs, planned.fingerprint) as checkpoint:
        if checkpoint.complete:
            log.info("An earlier try had already written every output.")
            checkpoint.finish()
            return take_rows(read_runs(checkpoint.store.path), slice(-len(planned.dataset), None))
        pending = checkpoint.unpublished(outputs)
        _check_outputs(planned, pending, checkpoint.store)
        checkpoint.begin(pending)
        if planned.model and planned.model.subgraphs:
            _drop_narrower_parts(checkpoint.parts, planned)
        with checkpoint.discarded_on_bad_input():
            runs = _run(planned, where, progress, checkpoint.parts)
        checkpoint.publish(pending, runs)
        return runs


def _drop_narrower_parts(saved: SavedParts, planned: Plan) -> None:
    """Chunks that were saved without the columns of subgraphs are recorded again."""
    assert planned.model
    parts, width = saved.settle(len(planned.dataset)), len(planned.model.tensors)
    if parts and saved.load(parts[0])["extremes/min"].shape[1] != width:
        saved.drop(parts)


def _check_outputs(
    planned: Plan, outputs: Sequence[Output], own_store: Output | None = None
) -> None:
    for output in outputs:
        if not own_store or output.target != own_store.target:
            output.check_finished()
        output.check_replaceable()
    check_appendable(outputs, cache(partial(_first_run, planned)))


def _first_run(planned: Plan) -> Runs:
    first = replace(planned, dataset=open_dataset(planned.dataset, limit=1))
    return execute(first.job, Local("sync", 1))


def _run(planned: Plan, where: Scheduler, progress: bool, saved: SavedParts | None = None) -> Runs:
    warn_about_model(planned.dataset, planned.model)
    return execute(planned.job, where, progress, saved)
