"""A percentile of all of a tensor's values, as `numpy.percentile` defines it."""

import numpy as np

from calispan.tasks.statistics.histograms import Distribution


def value_percentile(values: Distribution, percent: float) -> float:
    if percent in (0, 100):
        return float(values.upper[-1] if percent else values.lower[0])
    ends = np.cumsum(values.counts)
    rank, fraction = divmod((ends[-1] - 1) * percent / 100, 1)
    ranks = np.minimum([int(rank), int(rank) + 1], ends[-1] - 1)
    bins = np.searchsorted(ends, ranks, side="right")
    # A bin's values are taken to be evenly spread over it.
    from_top = (ends[bins] - ranks - 0.5) / values.counts[bins]
    below, above = values.upper[bins] - from_top * (values.upper[bins] - values.lower[bins])
    return float(below + fraction * (above - below))
