"""The main job: record a dataset in parallel and publish the runs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

from calispan.pipeline.execution.checkpoint import Checkpoint, open_checkpoint
from calispan.pipeline.execution.executor import execute, execute_into, spread_over
from calispan.pipeline.execution.job import job_token
from calispan.pipeline.execution.local import Local
from calispan.pipeline.execution.schedulers import Scheduler, open_scheduler
from calispan.pipeline.measuring.caveats import Caveats, warn_about_model
from calispan.pipeline.measuring.inputs import open_inputs_if_any
from calispan.pipeline.measuring.plan import Plan, plan
from calispan.pipeline.measuring.screening import without_bad_samples
from calispan.pipeline.publishing.outputs import Output, job_inputs
from calispan.pipeline.publishing.publication import open_publication
from calispan.pipeline.publishing.results import (
    Paths,
    check_appendable,
    check_room,
    result_outputs,
    write_result,
)
from calispan.tasks.backends import ModelLike
from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.core.stream import Stream, stream_of
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import Dataset, unchanged
from calispan.tasks.formats.repeats import telltale_rows, telltales
from calispan.tasks.formats.results import read_stream
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.models.model import Model
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import BadSampleError
from calispan.tasks.support.python_terms import public
from calispan.tasks.support.threads import in_threads
from calispan.tasks.work.recorded import saved_runs

_FIRST_OF_A_STREAM = 8


@public
def record(
    data: DataLike,
    model: ModelLike | None = None,
    outputs: Paths = (),
    *,
    signature: str | None = None,
    state: str | None = None,
    histograms: bool = False,
    per_channel: bool = False,
    append: bool = False,
    force: bool = False,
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
        state: For a model that keeps state between calls: "stream" or "reset".
        histograms: Also count all values. Of the formats, only a .zarr store keeps them.
        per_channel: Also keep each channel's minimum, maximum, mean and variance, likewise.
        append: Add the runs to existing outputs.
        force: Append even samples that an output has, or that were prepared in another way.
        overwrite: Replace existing outputs.
        chunk_size: Samples per task. By default it follows their size, and the workers.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client. By default,
            the one in Dask's configuration, or else the current Client, if there is one.
        progress: Show progress on standard error.
    """
    targets = result_outputs(outputs, append, overwrite, force)
    options = {"histograms": histograms, "per_channel": per_channel, "chunk_size": chunk_size}
    dataset, model = open_inputs_if_any(data, model, signature, state)
    return record_to(targets, dataset, model, options, scheduler, workers, progress, keep=True)


def record_to(
    outputs: Sequence[Output],
    dataset: Dataset,
    model: Model | None,
    options: Mapping[str, Any],
    scheduler: Any,
    workers: int | None,
    progress: bool,
    keep: bool,
) -> Runs:
    """Without `keep`, the table is never held whole, and only its first runs are returned."""
    dataset, model = open_inputs_if_any(dataset, model, None, None)
    for output in outputs:
        output.check_place(job_inputs(dataset, model))
    with ExitStack() as stack:
        # Entered first, so that it ends last: nothing may be left to fail after that.
        ending = stack.enter_context(ExitStack())
        where = stack.enter_context(open_scheduler(scheduler, workers, use_current_client=True))
        dataset = without_bad_samples(dataset, where, progress)
        planned = plan(dataset, model, workers=where.workers, **options)
        publication, pending, fingerprint = None, list(outputs), planned.fingerprint
        if any(output.is_store for output in outputs):
            fingerprint = fingerprint | dataset.fingerprint(lasting=True)
        if outputs:
            publication = ending.enter_context(open_publication(outputs, job_token(fingerprint)))
            pending = publication.unpublished()
        checkpoint = None
        if store := next((output for output in outputs if output.is_store), None):
            checkpoint = stack.enter_context(open_checkpoint(store, fingerprint))
            pending = [] if checkpoint.complete else checkpoint.unpublished(pending)
            if not pending:
                return _from_the_store(store, planned, keep)
        _check_outputs(planned, pending, store, bool(checkpoint and checkpoint.resuming))
        runs = _recorded(stack, planned, where, progress, checkpoint, pending, keep)
        noted = {**planned.subject.recording, "telltales": telltales(runs)}
        runs = replace(runs, head=replace(runs.head, recordings=(noted,)))
        caveats = Caveats(runs.blocks())
        if publication:
            spread = spread_over(where) if checkpoint and not keep else in_threads
            publication.publish(pending, partial(write_result, runs, spread))
    caveats.warn_about_values()
    caveats.warn_about_subgraphs(model, "The tensors there are unobserved.")
    return runs.head


def _recorded(
    stack: ExitStack,
    planned: Plan,
    where: Scheduler,
    progress: bool,
    checkpoint: Checkpoint | None,
    pending: Sequence[Output],
    keep: bool,
) -> Stream:
    saved = None
    if checkpoint:
        checkpoint.begin(pending)
        saved = checkpoint.parts
        if planned.model and planned.model.subgraphs:
            _drop_narrower_parts(saved, planned)
    elif not keep and not where.is_remote and len(planned.dataset) > (planned.job.most_merged or 0):
        scratch = stack.enter_context(Scratch())
        saved = SavedParts(scratch.folder / "parts", str(scratch.folder))
    guard = checkpoint.discarded_on_bad_input() if checkpoint else nullcontext()
    with guard, unchanged(planned.dataset):
        return _run(planned, where, progress, saved, keep)


def _from_the_store(store: Output, planned: Plan, keep: bool) -> Runs:
    """An earlier try had written every output, and was killed while tidying up."""
    runs, count = read_stream(store.path), len(planned.dataset)
    last = runs.read(range(max(0, runs.count - (count if keep else 1)), runs.count))
    return replace(take_rows(last, slice(None)), recordings=(planned.subject.recording,))


def _drop_narrower_parts(saved: SavedParts, planned: Plan) -> None:
    """Chunks that were saved without the columns of subgraphs are recorded again."""
    assert planned.model
    parts, width = saved.settle(len(planned.dataset)), len(planned.model.tensors)
    if parts and saved.load(parts[0])["extremes/min"].shape[1] != width:
        saved.drop(parts)


def _check_outputs(
    planned: Plan, outputs: Sequence[Output], own_store: Output | None, resuming: bool
) -> None:
    for output in outputs:
        if not own_store or output.target != own_store.target:
            output.check_finished()
        output.check_replaceable()
    check_room(outputs, len(planned.dataset), planned.subject.tensors)
    some_runs = cache(partial(_telltale_runs, planned))
    for output in outputs:
        if output.append and output.occupied:
            # The first try has looked for repeats, and so one sample is enough to check the model.
            force = output.force or resuming
            check_appendable(replace(output, force=force), some_runs(1 if force else None))


def _telltale_runs(planned: Plan, most: int | None) -> Stream:
    """A few runs that stand for all. Samples that fail are left for the job itself to name."""
    dataset = planned.dataset
    rows = telltale_rows(min(len(dataset), _FIRST_OF_A_STREAM) if dataset.stream else len(dataset))

    def recorded(rows: Sequence[int]) -> Runs:
        few = replace(dataset, samples=tuple(dataset.samples[row] for row in rows))
        return execute(replace(planned, dataset=few, chunk_size=len(rows)).job, Local("sync", 1))

    try:
        runs = recorded(rows[:most])
    except BadSampleError:
        runs = recorded(rows[:1])
    return stream_of(replace(runs, recordings=(planned.subject.recording,)))


def _run(
    planned: Plan, where: Scheduler, progress: bool, saved: SavedParts | None, keep: bool
) -> Stream:
    warn_about_model(planned.dataset, planned.model)
    if keep or not saved:
        return stream_of(execute(planned.job, where, progress, saved))
    return saved_runs(planned.subject, saved, execute_into(planned.job, where, progress, saved))
