"""ONE's percentile and moving average of per-run extremes, to the bit, for all tensors at once.

Each takes a table of runs by tensors, in which NaN marks a run that is left out. The mix of
float32 and float64 steps is ONE's own.
"""

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float32]
_BLOCK_CELLS = 2**23


def percentile(table: Table, percent: float) -> Table:
    blocks = np.array_split(table, max(1, min(table.shape[1], table.size // _BLOCK_CELLS)), axis=1)
    return np.concatenate([_percentile(block, np.float32(percent)) for block in blocks])


def _percentile(table: Table, percent: np.float32) -> Table:
    ordered = np.array(table.T, order="C")
    ordered.sort()  # NaN goes last.
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    tensors = np.arange(len(ordered))
    if percent in (0, 100):
        return np.asarray(ordered[tensors, last if percent else 0])
    steps = last.astype(np.float32)
    index = np.minimum(np.floor((steps * percent).astype(float) / 100).astype(int), last)
    below, above = ordered[tensors, index], ordered[tensors, np.minimum(index + 1, last)]
    with np.errstate(all="ignore"):
        at = (index.astype(np.float32) / steps).astype(float)
        fraction = ((float(percent) / 100 - at) / ((index + 1.0) / last - at)).astype(np.float32)
        result = below + fraction * (above - below)
    # NaN here comes from a single run, or from interpolating at an infinity.
    return np.asarray(np.where(np.isnan(result), below, result))


def moving_average(table: Table, batch: int, constant: float, extreme: np.ufunc) -> Table:
    """`extreme` is np.fmin or np.fmax: a batch counts by its extreme, not its mean."""
    gaps = np.isnan(table)
    if gaps.any():
        table = np.take_along_axis(table, np.argsort(gaps, axis=0, kind="stable"), axis=0)
    alpha = np.float32(1.0 - float(np.float32(constant)))
    average, *batches = extreme.reduceat(table, range(0, len(table), batch), axis=0)
    for values in batches:
        with np.errstate(all="ignore"):
            mixed = (average * alpha).astype(float) + values.astype(float) * (1.0 - float(alpha))
            # NaN is a tensor with no more runs, or an infinity that met its opposite or a zero.
            average = np.where(np.isnan(mixed), extreme(average, values), mixed).astype(np.float32)
    return np.asarray(average)
