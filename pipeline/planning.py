"""Plan a recording: cut the dataset into chunks and build the Dask graph, running nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from calispan.pipeline.schedulers import count_workers
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.errors import CalispanError, at_least, plural
from calispan.tasks.record import record_chunk
from calispan.tasks.runs import concatenate
from calispan.tasks.runtimes import ModelLike, load_model, read_content
from calispan.tasks.runtimes.model import Model

# Enough chunks that workers finish together, and small enough that losing one costs little.
_CHUNKS_PER_WORKER = 16
_MAX_CHUNK_BYTES = 64 * 2**20
_MAX_SAMPLES_WITH_MODEL, _MAX_SAMPLES_WITHOUT = 256, 4096
_MERGE_WIDTH = 16


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A recording that has not run yet. `graph.compute()` gives its Runs."""

    dataset: Dataset
    model: Model | None
    chunk_size: int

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

    def chunk_graph(
        self, chunks: list[range], send_model: bool
    ) -> tuple[dict[Key, Any], dict[Key, range]]:
        """The tasks that record these chunks, and the rows that each one's result fills.

        With `send_model`, the model's bytes are one node, which Dask copies to a worker once.
        """
        graph: dict[Key, Any] = {}
        content = None
        if self.model and send_model:
            content = TaskRef(f"model-{self.model.digest}")
            graph[content.key] = DataNode(content.key, read_content(self.model))
        token = tokenize(self.dataset.fingerprint(), self.model and self.model.digest)
        rows_of: dict[Key, range] = {}
        for rows in chunks:
            key = (f"record-{token}", rows.start, rows.stop)
            chunk = self.dataset.chunk(self.dataset.samples[rows.start : rows.stop])
            graph[key] = Task(key, record_chunk, chunk, self.model, content)
            rows_of[key] = rows
        return graph, rows_of


def plan(
    data: DataLike,
    model: ModelLike | None = None,
    *,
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
    most = _MAX_SAMPLES_WITH_MODEL if loaded else _MAX_SAMPLES_WITHOUT
    return Plan(dataset, loaded, chunk_size or default_chunk_size(dataset, workers, most))


def default_chunk_size(dataset: Dataset, workers: int | None, most: int) -> int:
    balanced = math.ceil(len(dataset) / (count_workers(workers) * _CHUNKS_PER_WORKER))
    return max(1, min(balanced, most, _MAX_CHUNK_BYTES // (1 + dataset.sample_bytes)))


def split(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
