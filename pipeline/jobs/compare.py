"""Measure a quantized model against its float model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.kept import open_kept
from calispan.pipeline.execution.schedulers import Scheduler, open_scheduler
from calispan.pipeline.publishing.outputs import PathArg, job_inputs
from calispan.tasks.backends import ModelLike, load_model, read_graph, with_content
from calispan.tasks.chunk.score import concatenated, output_errors, output_scores, tensor_errors
from calispan.tasks.core.errors import CalispanError, log, plural
from calispan.tasks.core.model import Loaded, Model
from calispan.tasks.core.scores import Scores, rank_tensors
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.core.text_table import Row
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset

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
    runs: PathArg | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> Comparison:
    """Score a quantized model against its float model. Tensors are matched by name.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: The float model.
        quantized: The model to score.
        runs: A .zarr store of this comparison's own, from which an interrupted job resumes.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
    """
    model, quantized = load_model(model), load_model(quantized)
    dataset = open_dataset(data, model)
    with ExitStack() as stack:
        where, kept = stack.enter_context(open_scheduler(scheduler, workers)), None
        if runs is not None:
            digests = {"model": model.digest, "quantized model": quantized.digest}
            inputs = job_inputs(dataset, model)
            kept = stack.enter_context(
                open_kept(runs, "compare", dataset.fingerprint() | digests, inputs)
            )
        job = scoring_job(dataset, model, [quantized], where)
        (scores,) = execute(job, where, progress, kept.parts("outputs") if kept else None)
        if isinstance(scores, CalispanError):
            raise scores
        # A second pass, since exposing tensors stops the runtime from fusing integer operators.
        ranking = _ranking_job(dataset, model, quantized, where)
        errors = execute(ranking, where, progress, kept.parts("tensors") if kept else None)
        if kept:
            kept.finish()
    tensors = rank_tensors(errors["errors"], model, read_graph(with_content(model)))
    hint_if_poor(scores, "It must be the one that the quantized model was calibrated with.")
    return Comparison(len(dataset), scores, tensors)


def hint_if_poor(scores: Scores, advice: str) -> None:
    if scores.sqnr_db is not None and scores.sqnr_db < _POOR_DB:
        log.info(f"The error is large. Check the data's preprocessing. {advice}")


def scoring_job(
    dataset: Dataset, reference: Model | Loaded, models: Sequence[Model | Loaded], where: Scheduler
) -> Job[list[Scores | CalispanError]]:
    """Gives each model's scores, or why it does not run."""
    exact, *others = (m.model if isinstance(m, Loaded) else m for m in (reference, *models))
    return Job(
        name="score",
        activity="Scoring",
        rows=dataset,
        chunk_size=default_chunk_size(dataset, where.workers, runs_model=True),
        work=partial(output_errors, exact, others),
        merge=concatenated,
        finish=partial(output_scores, exact.outputs, len(models)),
        models=[reference, *models],
    )


def _ranking_job(dataset: Dataset, model: Model, quantized: Model, where: Scheduler) -> Job[Arrays]:
    return Job(
        name="compare",
        activity="Comparing",
        rows=dataset,
        chunk_size=default_chunk_size(dataset, where.workers, runs_model=True),
        work=partial(tensor_errors, model, quantized),
        merge=concatenated,
        finish=concatenated,
        models=[model, quantized],
    )
