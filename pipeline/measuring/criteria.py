"""The user's own measure of a model, from the labels and the metric that a job is given."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.measuring.language import language_of
from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.core.goal import Goal
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.groups import Grouped
from calispan.tasks.datasets.items import BESIDE
from calispan.tasks.datasets.labels import ColumnLabels, FolderLabels
from calispan.tasks.formats.labels import Accuracy, LabelsLike, read_labels
from calispan.tasks.frontends.processors import TEXT, class_names, load_processor
from calispan.tasks.graph.parts import output_parts
from calispan.tasks.metrics import METRICS
from calispan.tasks.metrics.named import CLASSES, TEXTS, Truth, labels_for, named_metric
from calispan.tasks.metrics.whole_set import SetMetric
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import is_path
from calispan.tasks.support.errors import CalispanError, listing, one_of
from calispan.tasks.work.score import Criteria, Metric, by_chance

MetricLike = str | Metric | SetMetric


def criteria_for(
    dataset: Dataset, model: Model, labels: LabelsLike | None, metric: MetricLike | None, goal: Goal
) -> Criteria:
    """With as yet no parts."""
    language = language_of(dataset, model)
    if goal.max_kl and not language:
        raise CalispanError(
            f"{model.label}: does not predict each next token, so --max-kl would measure nothing. "
            "Use --min-sqnr or --max-drop."
        )
    return _by_metric(dataset, model, labels, metric, goal)._replace(language=language)


def _by_metric(
    dataset: Dataset, model: Model, labels: LabelsLike | None, metric: MetricLike | None, goal: Goal
) -> Criteria:
    gates = bool(goal.metric_flag)
    if metric is not None and not isinstance(metric, str):
        if labels is not None:
            raise CalispanError("labels and metric contradict each other. Give one.")
        chance = partial(by_chance, metric) if gates and callable(metric) else None
        return Criteria((), metric, chance=chance, gates=gates)
    one_of("metric", name := (metric or METRICS[0]).lower(), METRICS)
    asking = goal.metric_flag or "--metric" * bool(metric)
    if labels is None and not asking and not dataset.labels:
        return Criteria(())
    if labels is not None and isinstance(dataset.labels, ColumnLabels):
        raise CalispanError("--labels and --label-column contradict each other. Give one.")
    count, threshold = _first_output(model)
    if labels is None and not asking and isinstance(dataset.labels, FolderLabels) and not count:
        return Criteria(())
    rows, places = _rows_of(dataset)
    classes = class_names(model.home) or class_names(dataset.home)
    found = _labels(rows, labels, labels_for(name), classes, count, asking)
    if found is None:
        return Criteria(())
    if name != METRICS[0]:
        truth = Truth(found[places], _queries(rows)[places], threshold, _decoder(dataset, name))
        return Criteria((), named_metric(name, truth), gates=gates)
    label = (
        str(labels) if is_path(labels) else "labels" if labels is not None else rows.source.label
    )
    accuracy = Accuracy(label, found[places if places.shape[1] > 1 else places[:, 0]], threshold)
    seen, counts = np.unique(accuracy.classes[np.asarray(dataset.samples)], return_counts=True)
    shares = dict(zip(seen.tolist(), counts / counts.sum(), strict=True))
    return Criteria((), accuracy, name, partial(accuracy.by_chance, shares), gates=gates)


def _rows_of(dataset: Dataset) -> tuple[Dataset, NDArray[np.int64]]:
    """What the labels go by, and the rows of each sample. In a fixed batch, each has its own."""
    source = dataset.source
    if not isinstance(source, Grouped):
        return dataset, np.arange(dataset.samples[-1] + 1)[:, np.newaxis]
    rows = Dataset(
        source.inner, range(source.inner.count), labels=dataset.labels, home=dataset.home
    )
    return rows, source.rows_of(range(source.count))


def _first_output(model: Model) -> tuple[int | None, float]:
    """How many classes it has, if it is one row, and above which value a single score means yes."""
    graph = read_graph(with_content(model))
    first = output_parts(graph, model.entry)[0]
    shape = graph.type_of(first.output).shape or ()
    count = (
        2
        if len(shape) < 2 and None in shape
        else max(2, shape[-1])
        if shape and shape[-1]
        else None
    )
    is_row = set(shape[1:-1]) <= {1} and not first.selection
    return count if is_row else None, 0.5 if first.bounded else 0.0


def _labels(
    dataset: Dataset,
    labels: LabelsLike | None,
    kind: str,
    classes: Sequence[str],
    count: int | None,
    asking: str,
) -> NDArray[Any] | None:
    """By sample. None if only subfolders could give them, and those are not the model's classes."""
    own, source = dataset.labels, dataset.source
    if kind == TEXTS and not isinstance(own, ColumnLabels):
        raise CalispanError("An error rate needs transcripts. Give a table and --label-column.")
    values: Any
    if labels is not None or not own:
        values = read_labels(
            _carried(dataset, labels, asking), source.count, source.label, kind == CLASSES
        )
        return np.asarray(values.astype(np.int64) if kind == CLASSES else values)
    items = source.items_of(dataset.samples)
    if isinstance(own, FolderLabels):
        if (numbers := own.numbering(classes, count)) is None and asking:
            raise CalispanError(
                f"{own.label}: its subfolders, {listing(sorted(set(own.folders)))}, are not the "
                "model's classes. Name them by class or by number, or give --labels."
            )
        if numbers is None:
            return None
        values = [numbers[name] for name in own.texts(items)]
    else:
        values = own.texts(items) if kind == TEXTS else own.numbers(items, classes, kind == CLASSES)
    return _by_sample(dataset, values, {TEXTS: object, CLASSES: np.int64}.get(kind, float))


def _queries(dataset: Dataset) -> NDArray[Any]:
    """Without pairs, all samples are ranked against each other."""
    own, items = dataset.labels, dataset.source.items_of(dataset.samples)
    return _by_sample(dataset, own.queries(items) if isinstance(own, ColumnLabels) else 0, np.int64)


def _by_sample(dataset: Dataset, values: Any, dtype: Any) -> NDArray[Any]:
    found = np.zeros(dataset.samples[-1] + 1, dtype)
    found[np.asarray(dataset.samples)] = values
    return found


def _decoder(dataset: Dataset, name: str) -> Any:
    if labels_for(name) != TEXTS:
        return None
    tokenizer = dataset.home and load_processor(dataset.home, TEXT, "the tokenizer")
    if "CTC" not in type(tokenizer).__name__:
        raise CalispanError(
            f"{name} needs a CTC model and its tokenizer, as wav2vec2 has. Give --processor, or "
            "in Python a SetMetric."
        )
    return tokenizer.decode  # type: ignore[union-attr]


def _carried(dataset: Dataset, labels: LabelsLike | None, asking: str) -> LabelsLike:
    """Those that the samples carry, if those are meant. No shuffling can part the two."""
    source = dataset.source
    single = [x for x in source.extras if math.prod(x.unit_shape) == 1]
    if labels is None:
        names = [x.name for x in single if x.dtype.kind in "iu"] or [x.name for x in single]
        likely = [name for name in names if re.fullmatch("labels?|targets?|y|class", name.lower())]
        if len(names := likely or names) != 1:
            choices = f" The samples also hold {listing(names)}." if names else ""
            raise CalispanError(
                f"{asking} needs something to measure. "
                f"Give --labels, --label-column or, in Python, metric=.{choices}"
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
