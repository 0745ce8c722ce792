"""The jobs that measure quantized models, for `compare` and for `quantize`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.work.score import (
    Criteria,
    concatenated,
    output_errors,
    output_scores,
    tensor_errors,
)


def scoring_job(
    dataset: Dataset,
    reference: Model | ModelFiles,
    models: Sequence[Model | ModelFiles],
    criteria: Criteria,
    where: Scheduler,
    cache: Path | None = None,
) -> Job[list[Scores | CalispanError]]:
    """Gives each model's scores, or why it does not run."""
    exact, *others = map(_described, (reference, *models))
    return Job(
        name="score",
        activity="Scoring",
        rows=dataset,
        chunk_size=default_chunk_size(dataset, where.workers, runs_model=True),
        work=partial(output_errors, exact, others, criteria, cache),
        merge=concatenated,
        finish=partial(output_scores, criteria, len(models)),
        models=[reference, *models],
    )


def ranking_job(
    dataset: Dataset,
    model: Model | ModelFiles,
    quantized: Model | ModelFiles,
    where: Scheduler,
) -> Job[Arrays]:
    """Gives the errors of the tensors that match by name."""
    return Job(
        name="compare",
        activity="Comparing",
        rows=dataset,
        chunk_size=default_chunk_size(dataset, where.workers, runs_model=True),
        work=partial(tensor_errors, _described(model), _described(quantized)),
        merge=concatenated,
        finish=concatenated,
        models=[model, quantized],
    )


def _described(model: Model | ModelFiles) -> Model:
    return model.model if isinstance(model, ModelFiles) else model
