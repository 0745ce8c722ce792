"""ONE's min/max rule: NaN and -FLT_MAX are ignored, and infinities count."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLT_MAX = np.finfo(np.float32).max
TAME_BELOW = 1e12
"""No sum of products of such values can overflow."""
_LIMITS = np.array([[TAME_BELOW], [TAME_BELOW], [FLT_MAX]], np.float32)


class Exact(NamedTuple):
    """What one tensor held in one run. With no value left, min and max are NaN."""

    min: float
    max: float
    nonfinite: int
    masked: int


def exact_extremes(values: NDArray[Any]) -> Exact:
    values = as_float32(values).reshape(-1)
    nonfinite = values.size - np.count_nonzero(np.isfinite(values))
    is_masked = values == -FLT_MAX
    masked = np.count_nonzero(is_masked)
    if masked:
        values = np.where(is_masked, np.float32(np.nan), values)
    if nonfinite:
        # Dropped, not left to fmin: that honours signalling NaNs on some processors.
        values = values[~np.isnan(values)]
    if not values.size:
        return Exact(np.nan, np.nan, int(nonfinite), int(masked))
    return Exact(np.fmin.reduce(values), np.fmax.reduce(values), int(nonfinite), int(masked))


def quick_extremes(block: NDArray[Any]) -> NDArray[np.float32]:
    """Plain minima and maxima of each sample in a packed block, as two rows.

    They obey ONE's rule except where `untrusted` says so.
    """
    rows = as_float32(block).reshape(len(block), block[0].size)
    ends = np.empty((2, len(rows)), np.float32)
    np.minimum.reduce(rows, axis=1, initial=np.inf, out=ends[0])
    np.maximum.reduce(rows, axis=1, initial=-np.inf, out=ends[1])
    return ends


def untrusted(reductions: NDArray[np.float32]) -> list[int]:
    """The columns of minima, maxima and perhaps sums that met a value that is not tame, or none."""
    magnitudes = np.abs(reductions)
    if np.maximum.reduce(magnitudes, axis=None, initial=0) < TAME_BELOW:
        return []
    return list(np.flatnonzero(~(magnitudes < _LIMITS[: len(reductions)]).all(axis=0)).tolist())


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore"):  # A float64 that is too large counts as an infinity.
        return values.astype(np.float32)
