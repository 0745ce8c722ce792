"""Plan a recording: cut the dataset into chunks and build the Dask graph, running nothing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from calispan.pipeline.execution.chunks import chunk_arguments, default_chunk_size, split
from calispan.tasks.backends import ModelLike, load_model, with_content
from calispan.tasks.chunk.record import record_chunk
from calispan.tasks.core.errors import CalispanError, at_least, plural
from calispan.tasks.core.model import Model
from calispan.tasks.core.runs import concatenate
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats.saved_chunks import SavedChunks

_MERGE_WIDTH = 16


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A recording that has not run yet. `graph.compute()` gives its Runs."""

    dataset: Dataset
    model: Model | None
    chunk_size: int
    histograms: bool = False

    @property
    def chunks(self) -> list[range]:
        """The rows that each task records."""
        return list(split(range(len(self.dataset)), self.chunk_size))

    @property
    def graph(self) -> Delayed:
        """One task per chunk and a tree that merges them, for any Dask scheduler."""
        graph, chunks = self.chunk_graph(self.chunks, send_model=True)
        keys, token = list(chunks), tokenize(list(chunks))
        while len(keys) > 1:
            groups = [keys[i : i + _MERGE_WIDTH] for i in range(0, len(keys), _MERGE_WIDTH)]
            keys = [(f"merge-{token}", len(graph) + i) for i in range(len(groups))]
            for key, group in zip(keys, groups, strict=True):
                graph[key] = Task(key, concatenate, List(*map(TaskRef, group)))
        return Delayed(keys[0], graph)

    def __repr__(self) -> str:
        model = f" through {self.model.label}" if self.model else ""
        return (
            f"<Plan: {plural(len(self.dataset), 'sample')} of {self.dataset.source.label}{model}, "
            f"in {plural(len(self.chunks), 'chunk')} of {self.chunk_size}>"
        )

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Everything that decides the result, part by part. Chunks and workers do not."""
        return {
            **self.dataset.fingerprint(),
            "model": self.model.digest if self.model else "",
            "options": "histograms" if self.histograms else "",
        }

    def chunk_graph(
        self, chunks: list[range], send_model: bool, saved: SavedChunks | None = None
    ) -> tuple[dict[Key, Any], dict[Key, range]]:
        """The tasks that record these chunks, and the rows that each one's result fills.

        With `send_model`, the model's bytes are one node, which Dask copies to a worker once.
        """
        graph: dict[Key, Any] = {}
        content = None
        if self.model and send_model:
            content = TaskRef(f"model-{self.model.digest}")
            graph[content.key] = DataNode(content.key, with_content(self.model).content)
        token = tokenize(self.fingerprint, self.dataset.source.label, saved)
        rows_of: dict[Key, range] = {}
        for rows, chunk in zip(chunks, chunk_arguments(self.dataset, chunks, graph), strict=True):
            key = (f"record-{token}", rows.start, rows.stop)
            task = Task(key, record_chunk, chunk, self.model, content, self.histograms)
            graph[key] = Task(key, saved.save, rows, task) if saved else task
            rows_of[key] = rows
        return graph, rows_of


def plan(
    data: DataLike,
    model: ModelLike | None = None,
    *,
    histograms: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
) -> Plan:
    """Check that the data suits the model, and choose the chunks."""
    at_least(1, chunk_size=chunk_size)
    loaded = None if model is None else load_model(model)
    dataset = open_dataset(data, loaded)
    dataset.check_typed()
    if not loaded and not any(spec.dtype.kind == "f" for spec in dataset.inputs):
        raise CalispanError(
            f"{dataset.source.label}: has no float input to record. "
            "Give --model to record the tensors that it computes."
        )
    chunk_size = chunk_size or default_chunk_size(dataset, workers, bool(loaded))
    return Plan(dataset, loaded, chunk_size, histograms)
