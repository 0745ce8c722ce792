"""The jobs that measure quantized models, for `compare` and for `quantize`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from calispan.pipeline.execution.chunks import default_chunk_size
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.groups import Grouped
from calispan.tasks.datasets.items import BESIDE
from calispan.tasks.formats.labels import LabelsLike, read_labels
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing
from calispan.tasks.work.score import (
    Criteria,
    Metric,
    by_chance,
    concatenated,
    output_errors,
    output_scores,
    tensor_errors,
)


def criteria_for(
    dataset: Dataset, labels: LabelsLike | None, metric: Metric | None, goal: Goal
) -> Criteria:
    """With the user's own measure, and as yet no parts."""
    if labels is not None and metric is not None:
        raise CalispanError("labels and metric contradict each other. Give one.")
    gates = goal.max_drop is not None
    if metric is not None or (labels is None and not gates):
        return Criteria((), metric, chance=partial(by_chance, metric) if metric and gates else None)
    source = dataset.source
    if isinstance(source, Grouped):  # Each row of a batch has its own.
        rows = Dataset(source.rows, range(source.rows.count))
        accuracy = read_labels(_labels(rows, labels), len(rows), source.label)
        accuracy = replace(accuracy, classes=accuracy.classes[source.rows_of(range(source.count))])
    else:
        accuracy = read_labels(_labels(dataset, labels), source.count, source.label)
    classes, counts = np.unique(accuracy.classes[np.asarray(dataset.samples)], return_counts=True)
    shares = dict(zip(classes.tolist(), counts / counts.sum(), strict=True))
    return Criteria((), accuracy, "accuracy", partial(accuracy.by_chance, shares))


def _labels(dataset: Dataset, labels: LabelsLike | None) -> LabelsLike:
    """Those that the samples carry, if those are meant. No shuffling can part the two."""
    source = dataset.source
    single = [x for x in source.extras if math.prod(x.unit_shape) == 1]
    if labels is None:
        names = [x.name for x in single if x.dtype.kind in "iu"]
        likely = [name for name in names if re.fullmatch("labels?|targets?|y|class", name.lower())]
        if len(names := likely or names) != 1:
            choices = f" The samples also hold {listing(names)}." if names else ""
            raise CalispanError(
                "--max-drop needs something to measure. "
                f"Give --labels or, in Python, metric=.{choices}"
            )
    else:
        wanted = str(labels) if isinstance(labels, str | int) else None
        if not (names := [x.name for x in single if x.name.removeprefix(BESIDE) == wanted]):
            return labels
    if isinstance(labels, str) and Path(labels).is_file():
        raise CalispanError(
            f"'{labels}' is both a file and a part of {source.label}. "
            f"For the file, give ./{labels}."
        )
    found = np.zeros(source.count)
    found[np.asarray(dataset.samples)] = [
        x.item() for x in source.read_extra(names[0], dataset.samples)
    ]
    return found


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
