"""Plan a recording: cut the dataset into chunks and build the Dask graph, running nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version

from dask.delayed import Delayed

from calispan.pipeline.execution.chunks import default_chunk_size, split, threads_would_queue
from calispan.pipeline.execution.graph import JobGraph
from calispan.pipeline.execution.job import Job, entry_fingerprint, job_token, token_of
from calispan.pipeline.execution.local import Local, count_workers
from calispan.pipeline.measuring.inputs import open_inputs_if_any
from calispan.pipeline.measuring.screening import without_bad_samples
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.selection import index_spans
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.frontends import ModelLike
from calispan.tasks.models.model import Model
from calispan.tasks.statistics import ALWAYS, statistic_named
from calispan.tasks.support.errors import CalispanError, at_least, plural, printable
from calispan.tasks.support.python_terms import public
from calispan.tasks.work.record import observed_tensors, record_chunk
from calispan.tasks.work.recorded import Subject, merge_recorded, recorded_runs

_MOST_CELLS_IN_A_PART = 2**20


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A recording that has not run yet. `graph.compute()` gives its Runs."""

    dataset: Dataset
    model: Model | None
    chunk_size: int
    optional: Sequence[str] = ()
    """The optional statistics that it records."""

    @property
    def chunks(self) -> list[range]:
        """The rows that each task records."""
        return list(split(range(len(self.dataset)), self.chunk_size))

    @property
    def graph(self) -> Delayed:
        """The graph that `record` runs: one task per chunk, and a tree that merges them."""
        graph = JobGraph(self.job, send_files=True)
        return Delayed(graph.root, graph.tasks)

    def __repr__(self) -> str:
        model = f" through {self.model.label}" if self.model else ""
        return (
            f"<Plan: {plural(len(self.dataset), 'sample')} of {self.dataset.source.label}{model}, "
            f"in {plural(len(self.chunks), 'chunk')} of {self.chunk_size}>"
        )

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return {
            **self.dataset.fingerprint(),
            "model": self.model.digest if self.model else "",
            "options": " ".join(self.optional),
            **entry_fingerprint(self.model),
        }

    @cached_property
    def subject(self) -> Subject:
        dataset, model = self.dataset, self.model
        runtime = {"onnx": ["onnxruntime"], "": []}.get(
            model.format if model else "", ["ai-edge-litert"]
        )
        of_data = {x: self.fingerprint[x] for x in ("data", "choice of samples", "preprocessing")}
        recording = {
            "dataset": printable(dataset.source.label),
            "samples": len(dataset),
            "fingerprint": job_token(of_data),
            "source": token_of(of_data["data"], of_data["preprocessing"]),
            "chosen": ",".join(index_spans(dataset.samples)),
            "preprocessing": dataset.preprocessing,
            "state": model.state
            if model and (model.entry in model.stateful or model.feedback)
            else "",
            "model": printable(model.label) if model else "",
            "arguments": list(dataset.arguments),
            "available": dataset.source.count,
            "model_path": model.argument if model else "",
            "signature": entry_fingerprint(model).get("signature", ""),
            "options": list(self.optional),
            "skipped": list(dataset.skipped),
            "versions": {name: version(name) for name in ("calispan", "numpy", *runtime)},
        }
        recording |= {"feed_back": model.feedback_flags} if model and model.feedback else {}
        origins = dataset.samples, dataset.source.label, model.digest if model else ""
        return Subject(
            observed_tensors(dataset, model), (*ALWAYS, *self.optional), *origins, recording
        )

    @property
    def job(self) -> Job[Runs]:
        dataset, model, statistics = self.dataset, self.model, (*ALWAYS, *self.optional)
        return Job(
            name="record",
            activity="Recording",
            rows=dataset,
            chunk_size=self.chunk_size,
            work=partial(record_chunk, model, statistics),
            merge=partial(merge_recorded, statistics),
            finish=partial(recorded_runs, self.subject),
            models=[model] if model else [],
            identity=token_of(job_token(self.fingerprint), dataset.source.label, self.chunk_size),
            merge_width=2 if any(statistic_named(name).is_large for name in statistics) else 16,
            most_merged=_MOST_CELLS_IN_A_PART // len(self.subject.tensors),
            needs_processes=threads_would_queue(dataset),
        )


@public
def plan(
    data: DataLike,
    model: ModelLike | None = None,
    *,
    state: str | None = None,
    feed_back: Mapping[str, str] | None = None,
    histograms: bool = False,
    per_channel: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
) -> Plan:
    """Check that the data suits the model, and choose the chunks, without running anything.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: The float model. Without one, the dataset's own tensors are recorded.
        state: For a model that keeps state between calls: "stream" or "reset".
        feed_back: By an output's name, the input that gets it with the next sample.
        histograms: Also count all values.
        per_channel: Also keep each channel's minimum, maximum, mean and variance.
        chunk_size: Samples per task. By default it follows their size, and `workers`.
        workers: How many workers to plan for. By default, the cores available.
    """
    at_least(1, chunk_size=chunk_size)
    dataset, loaded = open_inputs_if_any(data, model, None, state, feed_back)
    dataset.check_typed()
    dataset = without_bad_samples(dataset, Local(None, count_workers(workers)))
    if not observed_tensors(dataset, loaded):
        raise CalispanError(
            f"{dataset.source.label}: has no float input to record. "
            "Give --model to record the tensors that it computes."
        )
    chunk_size = chunk_size or default_chunk_size(
        dataset, workers, bool(loaded), histograms or per_channel
    )
    chunk_size = max(chunk_size, dataset.stream_length)
    asked = {"histograms": histograms, "per_channel": per_channel}
    return Plan(dataset, loaded, chunk_size, tuple(name for name in asked if asked[name]))
