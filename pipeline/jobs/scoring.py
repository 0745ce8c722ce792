"""The jobs that measure quantized models, for `compare` and for `quantize`."""

from collections.abc import Sequence
from functools import partial

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.chunk.score import (
    Judge,
    Metric,
    concatenated,
    output_errors,
    output_scores,
    tensor_errors,
)
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.model import Loaded, Model
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats.labels import LabelsLike, read_labels


def judge_for(
    dataset: Dataset, labels: LabelsLike | None, metric: Metric | None, goal: Goal
) -> Judge:
    """With the user's own measure, and as yet no parts."""
    if labels is not None and metric is not None:
        raise CalispanError("labels and metric contradict each other. Give one.")
    if labels is not None:
        return Judge(
            (), read_labels(labels, dataset.source.count, dataset.source.label), "accuracy"
        )
    if goal.max_drop is not None and metric is None:
        raise CalispanError(
            "--max-drop needs something to measure. Give --labels, or metric= in Python."
        )
    return Judge((), metric)


def scoring_job(
    dataset: Dataset,
    reference: Model | Loaded,
    models: Sequence[Model | Loaded],
    judge: Judge,
    where: Scheduler,
) -> Job[list[Scores | CalispanError]]:
    """Gives each model's scores, or why it does not run."""
    exact, *others = map(_described, (reference, *models))
    return Job(
        name="score",
        activity="Scoring",
        rows=dataset,
        chunk_size=default_chunk_size(dataset, where.workers, runs_model=True),
        work=partial(output_errors, exact, others, judge),
        merge=concatenated,
        finish=partial(output_scores, judge, len(models)),
        models=[reference, *models],
    )


def ranking_job(
    dataset: Dataset,
    model: Model | Loaded,
    quantized: Model | Loaded,
    where: Scheduler,
    centred: bool = False,
) -> Job[Arrays]:
    """Gives the errors of the tensors that match by name."""
    return Job(
        name="compare",
        activity="Comparing",
        rows=dataset,
        chunk_size=default_chunk_size(dataset, where.workers, runs_model=True),
        work=partial(tensor_errors, _described(model), _described(quantized), centred),
        merge=concatenated,
        finish=concatenated,
        models=[model, quantized],
    )


def _described(model: Model | Loaded) -> Model:
    return model.model if isinstance(model, Loaded) else model
