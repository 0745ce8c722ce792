"""The range with the least squared quantization error.

A value beyond the range costs its squared distance from it. One that rounds to zero costs its own
square, and any other a twelfth of the squared step. Running sums over the bins give each
candidate's error without visiting the bins again.
"""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.statistics.histograms import Distribution, bin_edges

Floats = NDArray[np.float64]
_CANDIDATES = 16 * 128  # Every bin edge within 16 octaves of the extreme.
_MAX_ROUNDS = 8


class _Side:
    """The magnitudes of the values on one side of zero."""

    def __init__(self, lower: Floats, upper: Floats, counts: NDArray[np.int64]) -> None:
        self.extreme = float(upper.max(initial=0))
        self._centres = (lower + upper) / 2
        squares = counts * (self._centres**2 + (upper - lower) ** 2 / 12)
        moments = np.array([counts, counts * self._centres, squares])
        # Summed from each end, since subtracting from the total would lose the small terms.
        self._below = np.pad(moments.cumsum(axis=1), [(0, 0), (1, 0)])
        self._above = np.pad(moments[:, ::-1].cumsum(axis=1)[:, ::-1], [(0, 0), (0, 1)])

    def error(self, limit: Floats, step: Floats) -> Floats:
        clipped = np.searchsorted(self._centres, limit, side="right")
        zeroed = np.minimum(np.searchsorted(self._centres, step / 2), clipped)
        count, total, squares = self._above[:, clipped]
        clipping = squares - 2 * limit * total + limit**2 * count
        rounding = (self._below[0, clipped] - self._below[0, zeroed]) * step**2 / 12
        return np.asarray(clipping + rounding + self._below[2, zeroed])


def least_error(values: Distribution, bits: int, symmetric: bool) -> tuple[float, float]:
    lower, upper, counts = values
    above, below = lower > 0, np.flatnonzero(upper < 0)[::-1]
    positive = _Side(lower[above], upper[above], counts[above])
    negative = _Side(-upper[below], -lower[below], counts[below])
    if symmetric:
        limits = _limits(max(positive.extreme, negative.extreme))
        steps = limits / (2 ** (bits - 1) - 1)
        best = limits[np.argmin(positive.error(limits, steps) + negative.error(limits, steps))]
        return -float(best), float(best)

    def best_limit(side: _Side, other: _Side, fixed: float) -> float:
        limits = _limits(side.extreme)
        steps = (limits + fixed) / (2**bits - 1)
        errors = side.error(limits, steps) + other.error(np.full_like(limits, fixed), steps)
        return float(limits[np.argmin(errors)])

    ends = (negative.extreme, positive.extreme)
    for _ in range(_MAX_ROUNDS):
        high = best_limit(positive, negative, ends[0])
        before, ends = ends, (best_limit(negative, positive, high), high)
        if ends == before:
            break
    return -ends[0], ends[1]


def _limits(extreme: float) -> Floats:
    """Falling from the extreme, so that a tie clips least. No limit cuts through a bin."""
    top = int(np.float32(extreme).view(np.uint32)) >> 16
    return np.minimum(bin_edges(np.arange(top, max(top - _CANDIDATES, -1), -1))[1], extreme)
