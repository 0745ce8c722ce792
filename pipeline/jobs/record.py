"""The main job: record a dataset in parallel and publish the runs."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

from calispan.pipeline.execution.checkpoint import Checkpoint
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
    summary,
    write_result,
)
from calispan.tasks.core.runs import Runs, take_rows
from calispan.tasks.core.stream import Stream, stream_of
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import Dataset, unchanged
from calispan.tasks.formats.repeats import telltale_rows, telltales
from calispan.tasks.formats.results import read_stream
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.frontends import ModelLike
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
    feed_back: Mapping[str, str] | None = None,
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
        feed_back: By an output's name, the input that gets it with the next sample.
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
    dataset, model = open_inputs_if_any(data, model, signature, state, feed_back)
    options = {"histograms": histograms, "per_channel": per_channel, "chunk_size": chunk_size}
    targets = result_outputs(outputs, append, overwrite, force)
    return _record(targets, dataset, model, True, scheduler, workers, progress, **options)


@public
def record_to(
    outputs: Paths, data: DataLike, model: ModelLike | None = None, **options: Any
) -> dict[str, Any]:
    """`record`, in memory that does not grow with the samples. Gives what `record --json` prints.

    Args:
        outputs: Files to write the runs to.
        data: A Dataset, or anything that `open_dataset` takes.
        model: The float model. Without one, the dataset's own tensors are recorded.
        options: Those of `record`.
    """
    entry = (options.pop(name, None) for name in ("signature", "state", "feed_back"))
    writing = (options.pop(name, False) for name in ("append", "overwrite", "force"))
    targets, start = result_outputs(outputs, *writing), time.perf_counter()
    head = _record(targets, *open_inputs_if_any(data, model, *entry), False, **options)
    (made,), seconds = head.recordings, round(time.perf_counter() - start, 3)
    return {**summary(targets, head, made["samples"]), **made, "seconds": seconds}


def _record(
    outputs: Sequence[Output],
    dataset: Dataset,
    model: Model | None,
    keep: bool,
    scheduler: Any = None,
    workers: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Runs:
    """Without `keep`, the table is never held whole, and only its first runs are returned."""
    for output in outputs:
        output.check_place(job_inputs(dataset, model))
    with ExitStack() as stack:
        # Entered first, so that it ends last: nothing may be left to fail after that.
        ending = stack.enter_context(ExitStack())
        where = stack.enter_context(open_scheduler(scheduler, workers, use_current_client=True))
        dataset = without_bad_samples(dataset, where, progress)
        planned = plan(dataset, model, workers=where.workers, **options)
        publication, pending, fingerprint = None, list(outputs), planned.fingerprint
        if store := next((output for output in outputs if output.is_store), None):
            fingerprint = fingerprint | dataset.fingerprint(lasting=True)
        if outputs:
            publication = ending.enter_context(open_publication(outputs, job_token(fingerprint)))
            pending = publication.unpublished()
        if checkpoint := store and Checkpoint(store, fingerprint):
            pending = [] if checkpoint.complete else checkpoint.unpublished(pending)
            if not pending:
                checkpoint.finish()
                return _from_the_store(checkpoint.store, planned, keep)
        _check_outputs(planned, pending, store, bool(checkpoint and checkpoint.resuming))
        saved = _begun(checkpoint, planned, pending) if checkpoint else None
        if not (saved or keep or where.is_remote) and len(dataset) > (planned.job.most_merged or 0):
            folder = stack.enter_context(Scratch()).folder
            saved = SavedParts(folder / "parts", str(folder))
        recording = checkpoint.work.in_use(checkpoint.undo) if checkpoint else nullcontext()
        with recording, unchanged(dataset):
            runs = _run(planned, where, progress, saved, keep)
        with checkpoint.work.in_use() if checkpoint else nullcontext():
            noted = {**planned.subject.recording, "telltales": telltales(runs)}
            runs = replace(runs, head=replace(runs.head, recordings=(noted,)))
            caveats = Caveats(runs.blocks())
            if publication:
                spread = spread_over(where) if checkpoint and not keep else in_threads
                publication.publish(pending, partial(write_result, runs, spread))
        if checkpoint:
            checkpoint.finish()
    caveats.warn_about_values()
    caveats.warn_about_subgraphs(model, "The tensors there are unobserved.")
    return runs.head


def _from_the_store(store: Output, planned: Plan, keep: bool) -> Runs:
    """An earlier try had written every output, and was killed while tidying up."""
    runs, count = read_stream(store.path), len(planned.dataset)
    last = runs.read(range(max(0, runs.count - (count if keep else 1)), runs.count))
    return replace(take_rows(last, slice(None)), recordings=(planned.subject.recording,))


def _begun(checkpoint: Checkpoint, planned: Plan, pending: Sequence[Output]) -> SavedParts:
    """Chunks that an older release saved without the columns of subgraphs are recorded again."""
    checkpoint.begin(pending)
    saved, model = checkpoint.work.parts(), planned.model
    parts = saved.settle(len(planned.dataset)) if model and model.subgraphs else []
    if parts and saved.load(parts[0])["extremes/min"].shape[1] != len(planned.subject.tensors):
        saved.drop(parts)
    return saved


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
