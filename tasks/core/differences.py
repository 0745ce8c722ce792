"""Measure one quantized tensor against its float twin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.core.selected_rows import matched_share
from calispan.tasks.graph.parts import Members
from calispan.tasks.graph.selections import Selection

# The score of a class that is not there is rightly near zero. Its error counts against this share
# of the power of all classes.
_ABSENT_CLASS = 0.01


class Difference(NamedTuple):
    """One tensor in one sample. NaN marks a measure that does not apply."""

    signal: float = np.nan
    noise: float = np.nan
    cosine: float = np.nan
    agreement: float = np.nan
    misshapen: bool = False
    values: int = 0
    equal: float = np.nan
    """If the float tensor holds only whole numbers, the share that is the same in both."""
    stays_whole: bool = False


def difference(
    wanted: NDArray[Any], found: NDArray[Any], selection: Selection | None = None
) -> Difference:
    if selection:
        return Difference(agreement=matched_share(wanted, found, selection))
    misshapen = wanted.shape != found.shape
    if wanted.dtype.kind != "f":  # Classes or indices, whose distance means nothing.
        same = not misshapen and wanted.size and np.mean(wanted == found)
        return Difference(agreement=float(same) if wanted.size else np.nan, misshapen=misshapen)
    if wanted.size != found.size:  # As when a detector finds other boxes: all of it is lost.
        found = np.zeros_like(wanted)
    agreement = np.nan
    classes = wanted.shape[-1] if wanted.ndim else 1
    if classes > 1 and wanted.size and (wanted.ndim == 2 or wanted.size == classes):
        top = [values.reshape(-1, classes).argmax(axis=1) for values in (wanted, found)]
        agreement = float(np.mean(top[0] == top[1]))
    x, y, _ = _counted(wanted, found)
    with np.errstate(all="ignore"):
        error = x - y
        signal, noise = _dot(x, x), _dot(error, error)
        cosine = np.nan_to_num(_dot(x, y) / np.sqrt(signal * _dot(y, y))) if signal else np.nan
    noise = np.inf if np.isnan(noise) else noise
    counts = (float(np.mean(x == y)) if len(x) else 1.0, _is_whole(y)) if _is_whole(x) else ()
    return Difference(signal, noise, cosine, agreement, misshapen, len(x), *counts)


def _is_whole(values: NDArray[np.float64]) -> bool:
    return all(np.array_equal(part, np.rint(part)) for part in (values[:16], values))


def part_sums(
    wanted: NDArray[Any],
    found: NDArray[Any],
    whole: Difference,
    members: Sequence[Members],
    parts: int,
) -> NDArray[np.float64]:
    """For each part: its signal, its noise, how many values counted, and whether it exists."""
    sums = np.zeros((1 + parts, 4))  # Row 0 takes the values that are in no part.
    if whole.values and not whole.misshapen:
        sums[1] = whole.signal, whole.noise, whole.values, 1
        x, y, counted = _counted(wanted, found) if members else (wanted, found, ...)
        for member, class_scores in members:
            with np.errstate(all="ignore"):
                power = x * x
                if class_scores is not None and (own := class_scores[counted]).any():
                    power[own] += _ABSENT_CLASS * power[own].mean()
                terms = power, np.nan_to_num((x - y) ** 2, nan=np.inf, posinf=np.inf), None
            for column, term in enumerate(terms):
                sums[:, column] += np.bincount(1 + member[counted], term, len(sums))
            sums[1 + member, 3] = 1
    return sums[1:]


def _counted(wanted: NDArray[Any], found: NDArray[Any]) -> tuple[Any, Any, Any]:
    """Both as flat float64, but for where the float model has a mask, NaN or infinity."""
    x, y = wanted.ravel().astype(float), found.ravel().astype(float)
    counted = np.abs(x) < FLT_MAX
    return (x, y, ...) if counted.all() else (x[counted], y[counted], counted)


def _dot(x: NDArray[np.float64], y: NDArray[np.float64]) -> Any:
    return np.einsum("i,i", x, y)  # Not BLAS, whose threads would compete with the workers.
