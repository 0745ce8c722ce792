"""Check a method's options, and apply it to runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calispan.tasks.core.errors import CalispanError, at_least, one_of
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import Runs
from calispan.tasks.methods import DTYPES, HISTOGRAM_METHODS, METHODS
from calispan.tasks.methods.entropy import least_divergence
from calispan.tasks.methods.mse import least_error
from calispan.tasks.methods.one_arithmetic import Table, moving_average, percentile
from calispan.tasks.methods.value_percentile import value_percentile
from calispan.tasks.statistics.histograms import Distribution

_NO_SUCH_OPTION = "Options for the data go to open_dataset, as in preprocessing=Preprocessing(...)."


def estimate(runs: Runs, method: str, **given: Any) -> Ranges:
    options = method_options(method, given)
    ends = (_from_values if method in HISTOGRAM_METHODS else _from_extremes)(runs, method, options)
    return Ranges(runs.tensors, *ends, method, options, len(runs), runs.model_digest)


def method_options(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    one_of("method", method, METHODS)
    given = {name: _plain(value) for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in METHODS[method]:
            owners = " or ".join(other for other in METHODS if name in METHODS[other])
            hint = f"Choose the method {owners}." if owners else _NO_SUCH_OPTION
            raise CalispanError(f"The method {method} has no option {name}. {hint}")
        most = {"min_percentile": 100, "max_percentile": 100, "moving_avg_const": 1}.get(name)
        if most and not 0 <= value <= most:
            raise CalispanError(f"{name} must be from 0 to {most}, not {value}.")
    at_least(1, moving_avg_batch=given.get("moving_avg_batch"))
    options = {**METHODS[method], **given}
    if "dtype" in options:
        one_of("dtype", options["dtype"], DTYPES)
        options["symmetric"] = given.get("symmetric", options["dtype"] == "int16")
    return options


def _plain(value: Any) -> Any:
    """Options end up in JSON, which cannot hold NumPy's scalars."""
    return value.item() if isinstance(value, np.generic) else value


def _from_extremes(runs: Runs, method: str, options: Mapping[str, Any]) -> tuple[Table, Table]:
    if method == "percentile":
        return (
            percentile(runs.minima, options["min_percentile"]),
            percentile(runs.maxima, options["max_percentile"]),
        )
    if method == "moving-average":
        settings = options["moving_avg_batch"], options["moving_avg_const"]
        return (
            moving_average(runs.minima, *settings, np.fmin),
            moving_average(runs.maxima, *settings, np.fmax),
        )
    return np.fmin.reduce(runs.minima), np.fmax.reduce(runs.maxima)


def _from_values(runs: Runs, method: str, options: Mapping[str, Any]) -> tuple[Table, Table]:
    if not runs.histograms:
        raise CalispanError(
            f"The method {method} needs histograms, and these runs have none. Only a whole "
            "recording has them, from: calispan record DATA --model MODEL --histograms -o runs.zarr"
        )
    minima, maxima = _from_extremes(runs, "minmax", {})
    for column in range(len(runs.tensors)):
        values = runs.histograms.distribution(column, minima[column], maxima[column])
        if len(values.counts):  # Else it stays unobserved, or infinite.
            ends = _clip_points(values, method, options)
            minima[column], maxima[column] = np.clip(ends, values.lower[0], values.upper[-1])
    return minima + 0, maxima + 0  # Adding zero turns -0 into 0.


def _clip_points(
    values: Distribution, method: str, options: Mapping[str, Any]
) -> tuple[float, float]:
    if method == "value-percentile":
        return (
            value_percentile(values, options["min_percentile"]),
            value_percentile(values, options["max_percentile"]),
        )
    search = least_error if method == "mse" else least_divergence
    return search(values, DTYPES[options["dtype"]], options["symmetric"])
