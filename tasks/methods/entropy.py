"""The clipping threshold that loses the least information, by Kullback-Leibler divergence.

Magnitudes go into 2,048 equal bins. For each threshold, P is the bins below it, with the clipped
values added to the last. Q is the unclipped values, evened out over the occupied bins of each
quantization level. Exact zeros are left out: they lose nothing, and would outweigh the rest.
"""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.statistics.histograms import Distribution

_BINS, _STRIDE = 2048, 4


def least_divergence(values: Distribution, bits: int, symmetric: bool) -> tuple[float, float]:
    low, high = values.lower[0], values.upper[-1]
    extreme = max(-low, high)
    one_sided = low >= 0 or high <= 0
    levels = 2**bits if one_sided and not symmetric else 2 ** (bits - 1)
    if extreme == 0 or levels >= _BINS:
        return low, high
    threshold = extreme * best_bin_count(_magnitudes(values, extreme), levels) / _BINS
    return -threshold, threshold


def _magnitudes(values: Distribution, extreme: float) -> NDArray[np.float64]:
    counts = np.where((values.lower == 0) & (values.upper == 0), 0, values.counts)
    ends = np.cumsum(counts)
    edges = np.column_stack([values.lower, values.upper]).ravel()
    below = np.column_stack([ends - counts, ends]).ravel()
    grid = np.linspace(0, extreme, _BINS + 1)
    within = np.interp(grid, edges, below) - np.interp(-grid, edges, below)
    within[0], within[-1] = 0, ends[-1]
    return np.asarray(np.maximum(np.diff(within), 0))


def best_bin_count(histogram: NDArray[np.float64], levels: int) -> int:
    """How many of the equal bins to keep."""
    p = histogram / histogram.sum()
    mass, occupied, information = (np.append(0, np.cumsum(x)) for x in (p, p > 0, _xlogy(p, p)))
    kept = np.arange(len(p), levels - 1, -_STRIDE)  # Falling, so that a tie clips least.
    bounds = kept[:, None] * np.arange(levels + 1) // levels
    level_mass, level_bins = np.diff(mass[bounds]), np.diff(occupied[bounds])
    clipped, last = mass[-1] - mass[kept], p[kept - 1]
    level_bins[:, -1] += (last == 0) & (clipped > 0)
    q = level_mass / np.maximum(level_bins, 1)
    level_mass[:, -1] += clipped
    own = information[kept - 1] + _xlogy(last + clipped, last + clipped)
    return int(kept[np.argmin(own - _xlogy(level_mass, q).sum(axis=1))])


def _xlogy(x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(x > 0, x * np.log(y), 0)
