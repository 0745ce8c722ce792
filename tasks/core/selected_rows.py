"""How well the rows that two models select match, in whichever order they come."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph.selections import Selection

_TOLERANCE = 0.2
"""How far each value of a matching row may be off, as a share of its column's usual size."""
_MOST_ROWS, _MOST_GROUPS = 512, 16


def matched_share(wanted: NDArray[Any], found: NDArray[Any], selection: Selection) -> float:
    """Of the rows of whichever has more. NaN if neither has any."""
    if not wanted.size or not found.size or wanted.ndim != found.ndim:
        return 0.0 if wanted.size or found.size else np.nan
    exact = wanted.dtype.kind != "f" or np.array_equal(wanted, np.rint(wanted))
    x, y = (
        np.nan_to_num(np.atleast_1d(each).astype(float), posinf=0, neginf=0)
        for each in (wanted, found)
    )
    if not selection.reorders:
        same = x.shape == y.shape and np.mean(np.abs(x - y) <= _allowed(x, exact, None))
        return float(same)
    axis = _row_axis(x.shape, y.shape, selection)
    if np.delete(x.shape, axis).tolist() != np.delete(y.shape, axis).tolist():
        return 0.0
    if axis == x.ndim - 1 and x.shape[axis] not in selection.counts:  # Its columns come first.
        x, y, axis = np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0), 0
    groups = int(np.prod(x.shape[:axis]))
    x, y = (
        each.reshape(groups, each.shape[axis], -1)[:_MOST_GROUPS, :_MOST_ROWS] for each in (x, y)
    )
    unit = _allowed(x, exact, (0, 1))
    return float(np.mean([_paired(*rows) for rows in zip(x / unit, y / unit, strict=True)]))


def _allowed(values: NDArray[np.float64], exact: bool, axes: tuple[int, ...] | None) -> Any:
    return 0.49 if exact else np.maximum(_TOLERANCE * np.sqrt(np.mean(values**2, axes)), 1e-6)


def _row_axis(first: tuple[int, ...], second: tuple[int, ...], selection: Selection) -> int:
    declared = selection.shape if len(selection.shape or ()) == len(first) else None
    signs = [
        (
            length != other,
            length in selection.counts,
            bool(declared and not declared[axis]) and length > 1,
            length > 1,
        )
        for axis, (length, other) in enumerate(zip(first, second, strict=True))
    ]
    return signs.index(max(signs))


def _paired(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    close = cdist(first, second, "chebyshev") <= 1
    return float(close[linear_sum_assignment(close, maximize=True)].sum() / max(close.shape))
