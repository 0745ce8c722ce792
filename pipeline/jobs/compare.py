"""Measure a quantized model against its float model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task
from dask.typing import Key

from calispan.pipeline.execution.chunks import chunk_arguments, split
from calispan.pipeline.execution.local import count_workers, run_locally
from calispan.pipeline.execution.progress import show_progress
from calispan.tasks.backends import ModelLike, load_model, read_graph, with_content
from calispan.tasks.chunk.score import output_errors, tensor_errors
from calispan.tasks.core.errors import CalispanError, log, plural
from calispan.tasks.core.model import Model
from calispan.tasks.core.scores import Scores, rank_tensors, score
from calispan.tasks.core.text_table import Row
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset

_MAX_CHUNK = 256
_POOR_DB = 10


@dataclass(frozen=True, repr=False)
class Comparison:
    """A quantized model's scores, and its tensors by how much noise each adds."""

    samples: int
    scores: Scores
    tensors: list[Row]

    def __repr__(self) -> str:
        return f"<Comparison on {plural(self.samples, 'sample')}: {self.scores}>"


def compare(
    data: DataLike,
    model: ModelLike,
    quantized: ModelLike,
    *,
    workers: int | None = None,
    progress: bool = False,
) -> Comparison:
    """Score `quantized` against the float `model`. Tensors are matched by name."""
    model, quantized = load_model(model), load_model(quantized)
    dataset = open_dataset(data, model)
    (scores,) = score_models(dataset, model, [quantized], workers, progress)
    if isinstance(scores, CalispanError):
        raise scores
    # A second pass, since exposing tensors stops the runtime from fusing integer operators.
    parts = _map_chunks(tensor_errors, dataset, [model, quantized], workers, progress, "Comparing")
    tensors = rank_tensors(np.concatenate(parts), model, read_graph(with_content(model)))
    hint_if_poor(scores, "It must be the one that the quantized model was calibrated with.")
    return Comparison(len(dataset), scores, tensors)


def hint_if_poor(scores: Scores, advice: str) -> None:
    if scores.sqnr_db is not None and scores.sqnr_db < _POOR_DB:
        log.info(f"The error is large. Check the data's preprocessing. {advice}")


def score_models(
    dataset: Dataset, reference: Model, models: Sequence[Model], workers: int | None, progress: bool
) -> list[Scores | CalispanError]:
    """Each model's scores, or why it does not run."""
    arguments = [reference, models]
    chunks = _map_chunks(output_errors, dataset, arguments, workers, progress, "Scoring")
    results: list[Scores | CalispanError] = []
    for parts in zip(*chunks, strict=True):
        failures = [part for part in parts if isinstance(part, CalispanError)]
        results.append(failures[0] if failures else score(np.concatenate(parts), reference.outputs))
    return results


def _map_chunks(
    task: Callable[..., Any],
    dataset: Dataset,
    arguments: Sequence[Any],
    workers: int | None,
    progress: bool,
    verb: str,
) -> list[Any]:
    workers = count_workers(workers)
    # Few chunks, since each one starts its own sessions.
    chunks = list(split(range(len(dataset)), min(_MAX_CHUNK, math.ceil(len(dataset) / workers))))
    graph: dict[Key, Any] = {}
    sizes: dict[Key, int] = {}
    for rows, chunk in zip(chunks, chunk_arguments(dataset, chunks, graph), strict=True):
        key = (task.__name__, rows.start)
        graph[key], sizes[key] = Task(key, task, chunk, *arguments), len(rows)
    results: dict[Key, Any] = {}
    with show_progress(progress, verb, len(dataset)) as advance:

        def receive(key: Key, result: Any) -> None:
            results[key] = result
            advance(sizes[key])

        run_locally(graph, sizes, receive, "threads", workers)
    return [results[key] for key in sizes]
