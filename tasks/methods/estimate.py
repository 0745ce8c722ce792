"""Apply a method to runs."""

from dataclasses import asdict

import numpy as np

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import Runs
from calispan.tasks.methods import (
    LeastError,
    Method,
    MinMax,
    MovingAverage,
    Percentile,
    Search,
    ValuePercentile,
)
from calispan.tasks.methods.entropy import least_divergence
from calispan.tasks.methods.mse import least_error
from calispan.tasks.methods.one_arithmetic import Table, moving_average, percentile
from calispan.tasks.methods.value_percentile import value_percentile
from calispan.tasks.schemes.scheme import ACTIVATIONS
from calispan.tasks.statistics.histograms import Distribution
from calispan.tasks.support.errors import CalispanError


def estimate(runs: Runs, method: Method) -> Ranges:
    ends = _ends(runs, method)
    return Ranges(runs.tensors, *ends, method.name, asdict(method), len(runs), runs.model_digest)


def _ends(runs: Runs, method: Method) -> tuple[Table, Table]:
    match method:
        case Search() | ValuePercentile():
            return _from_values(runs, method)
        case Percentile(low, high):
            return percentile(runs.minima, low), percentile(runs.maxima, high)
        case MovingAverage(batch, constant):
            return (
                moving_average(runs.minima, batch, constant, np.fmin),
                moving_average(runs.maxima, batch, constant, np.fmax),
            )
        case MinMax():
            return np.fmin.reduce(runs.minima), np.fmax.reduce(runs.maxima)


def _from_values(runs: Runs, method: Search | ValuePercentile) -> tuple[Table, Table]:
    if not runs.histograms:
        raise CalispanError(
            f"The method {method.name} needs histograms, and these runs have none. Only a whole "
            "recording has them, from: calispan record DATA --model MODEL --histograms -o runs.zarr"
        )
    minima, maxima = _ends(runs, MinMax())
    for column in range(len(runs.tensors)):
        values = runs.histograms.distribution(column, minima[column], maxima[column])
        if len(values.counts):  # Else it stays unobserved, or infinite.
            ends = _clip_points(values, method)
            minima[column], maxima[column] = np.clip(ends, values.lower[0], values.upper[-1])
    return minima + 0, maxima + 0  # Adding zero turns -0 into 0.


def _clip_points(values: Distribution, method: Search | ValuePercentile) -> tuple[float, float]:
    if isinstance(method, ValuePercentile):
        return (
            value_percentile(values, method.min_percentile),
            value_percentile(values, method.max_percentile),
        )
    search = least_error if isinstance(method, LeastError) else least_divergence
    return search(values, ACTIVATIONS[method.dtype].bits, bool(method.symmetric))
