"""The metrics that `--metric` names. scikit-learn, SciPy and jiwer compute them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.metrics.whole_set import SetMetric
from calispan.tasks.support.errors import CalispanError, require

CLASSES, NUMBERS, TEXTS = "classes", "numbers", "texts"
_RANKS = 10


class Truth(NamedTuple):
    """Each array is by sample, and then by its rows, of which a fixed batch has several."""

    labels: NDArray[Any]
    queries: NDArray[Any]
    threshold: float = 0.0
    """Above which a single score means yes."""
    decode: Callable[[Any], str] | None = None
    """From the likeliest token of each frame to the text."""


def labels_for(name: str) -> str:
    """What the labels of that metric are."""
    if name in ("wer", "cer"):
        return TEXTS
    return NUMBERS if name in ("ndcg", "mrr", "pearson", "spearman", "rmse", "mae") else CLASSES


def named_metric(name: str, truth: Truth) -> SetMetric:
    require("jiwer" if labels_for(name) == TEXTS else "sklearn", "metrics")
    rows = truth.labels.shape[1]
    predict = partial(_tokens if labels_for(name) == TEXTS else _scores, name, rows)
    lower = name in ("rmse", "mae", "wer", "cer")
    return SetMetric(partial(_score, name, truth), predict, name, lower)


def _scores(name: str, rows: int, outputs: list[NDArray[Any]]) -> NDArray[Any]:
    found = outputs[0]
    if sum(length > 1 for length in found.shape[rows > 1 :]) > 1 or found.size % rows:
        raise CalispanError(
            f"{name} needs one row of scores in the first output, but its shape is {found.shape}. "
            "In Python, give a SetMetric."
        )
    return found.reshape(rows, -1)


def _tokens(name: str, rows: int, outputs: list[NDArray[Any]]) -> NDArray[Any]:
    if outputs[0].ndim != 3:
        raise CalispanError(
            f"{name} needs a CTC model, whose first output has a score for each frame and token, "
            f"but its shape is {outputs[0].shape}."
        )
    return np.asarray(outputs[0].argmax(axis=-1))


def _score(name: str, truth: Truth, samples: NDArray[np.int64], predictions: list[Any]) -> float:
    labels = truth.labels[samples].ravel()
    if truth.decode:
        return _error_rate(name, labels, [truth.decode(row) for x in predictions for row in x])
    scores = np.concatenate(predictions)
    if not np.isfinite(scores).all():
        return math.nan
    if name in ("ndcg", "mrr"):
        return _ranking(name, labels, _single(name, scores), truth.queries[samples].ravel())
    if name in ("pearson", "spearman"):
        from scipy import stats

        correlation = getattr(stats, f"{name}r")
        return float(correlation(labels, _single(name, scores))[0]) if labels[1:].size else math.nan
    metrics = require("sklearn.metrics", "metrics")
    if labels_for(name) == NUMBERS:
        error = metrics.root_mean_squared_error if name == "rmse" else metrics.mean_absolute_error
        return float(error(labels, _single(name, scores)))
    is_class, count = scores.dtype.kind != "f", max(2, scores.shape[1])
    if not is_class and labels.max() >= count:
        raise CalispanError(
            f"A sample has class {labels.max()}, but the model's classes are 0 to {count - 1}. "
            "Number them from 0."
        )
    if name in ("roc-auc", "average-precision"):
        area = metrics.roc_auc_score if name == "roc-auc" else metrics.average_precision_score
        return float(area(labels, _single(name, scores))) if np.ptp(labels) else math.nan
    if scores.shape[1] > 1:
        picked = scores.argmax(axis=1)
    else:
        picked = scores[:, 0] if is_class else (scores[:, 0] > truth.threshold).astype(int)
    if name == "mcc":
        return float(metrics.matthews_corrcoef(labels, picked))
    is_binary = max(count - 1, labels.max(), picked.max()) == 1 and name != "macro-f1"
    measure = getattr(metrics, f"{name.removeprefix('macro-')}_score")
    return float(
        measure(labels, picked, average="binary" if is_binary else "macro", zero_division=0)
    )


def _single(name: str, scores: NDArray[Any]) -> NDArray[Any]:
    """Of two classes, how far the second leads."""
    if scores.shape[1] > 2:
        raise CalispanError(
            f"{name} needs one score for each sample, or two, but the model gives "
            f"{scores.shape[1]}. Choose another --metric."
        )
    return scores[:, 0] if scores.shape[1] == 1 else np.asarray(scores[:, 1] - scores[:, 0])


def _ranking(name: str, gains: NDArray[Any], scores: NDArray[Any], queries: NDArray[Any]) -> float:
    """The mean over the queries whose rows differ in relevance. Any order suits the others."""
    ndcg, found = require("sklearn.metrics", "metrics").ndcg_score, []
    for query in np.unique(queries):
        own, given = gains[rows := queries == query], scores[rows]
        if np.ptp(own):
            own = own - min(0, own.min())
            rank = np.count_nonzero(given >= given[own > own.min()].max())
            found.append(ndcg([own], [given], k=_RANKS) if name == "ndcg" else 1 / rank)
    return float(np.mean(found)) if found else math.nan


def _error_rate(name: str, spoken: Sequence[str] | NDArray[Any], heard: Sequence[str]) -> float:
    """Letter case and punctuation do not count."""
    jiwer = require("jiwer", "metrics")
    plain = jiwer.Compose(
        [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces()]
    )
    return float(getattr(jiwer, name)(*(plain([str(x) for x in own]) for own in (spoken, heard))))
