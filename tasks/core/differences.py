"""Measure one quantized tensor against its float twin."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.selected_rows import matched_share
from calispan.tasks.graph.parts import Members
from calispan.tasks.graph.selections import Selection

_NO_CLASSES = np.zeros(0, bool)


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
        agreement = np.count_nonzero(top[0] == top[1]) / len(top[0])
    signal, noise, cosine, count, equal, stays_whole = _loops().compared(*_flat(wanted, found))
    return Difference(signal, noise, cosine, agreement, misshapen, count, equal, stays_whole)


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
        for member, class_scores in members:
            scores = _NO_CLASSES if class_scores is None else class_scores
            _loops().add_to_parts(*_flat(wanted, found), member, scores, sums)
    return sums[1:]


def _flat(wanted: NDArray[Any], found: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """In one of the two types that the loops are compiled for."""
    dtype = np.float32 if wanted.dtype == found.dtype == np.float32 else np.float64
    return np.asarray(wanted, dtype).ravel(), np.asarray(found, dtype).ravel()


@cache
def _loops() -> Any:
    return import_module("calispan.tasks.core.error_loops")  # Numba is slow to import.
