"""Tensors whose extremes are a sample's own values, which a shared page must not show."""

import math

import numpy as np

from calispan.tasks.core.runs import Runs
from calispan.tasks.support.text_table import Row

_ENDS = ("min", "max", "other_min", "other_max", "offset")


def revealing_columns(runs: Runs) -> set[int]:
    """Those that hold one value in a sample, such as an age, and those whose extreme that is."""
    lows, highs = runs.minima, runs.maxima
    varies = np.fmin.reduce(lows) < np.fmax.reduce(highs)
    single = np.flatnonzero(varies & ~(lows < highs).any(axis=0))
    found = set(single.tolist())
    for column in (x for x in single if runs.tensors[x].key.kind == "input"):
        values = lows[:, [column]]
        shows = ((lows == values) | (highs == values)) & (values != 0)
        found.update(np.flatnonzero(shows.any(axis=0)).tolist())
    return found


def blurred(row: Row) -> Row:
    """With each end widened to one digit."""
    return row | {key: _outwards(row[key], "min" not in key) for key in _ENDS if row.get(key)}


def _outwards(value: float, upwards: bool) -> float:
    if not math.isfinite(value):
        return value
    unit = 10.0 ** math.floor(math.log10(abs(value)))
    return (math.ceil if upwards else math.floor)(value / unit) * unit
