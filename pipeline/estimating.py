"""Estimate one range per tensor from recorded runs, with no inference."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calispan.pipeline.results import RunsLike, load_runs
from calispan.tasks.errors import CalispanError, at_least, one_of
from calispan.tasks.methods.one_arithmetic import Table, moving_average, percentile
from calispan.tasks.ranges import Ranges, correct
from calispan.tasks.runs import Runs
from calispan.tasks.runtimes import ModelLike

# Each method's options, with their defaults.
METHODS: dict[str, dict[str, Any]] = {
    "minmax": {},
    "percentile": {"min_percentile": 1.0, "max_percentile": 99.0},
    "moving-average": {"moving_avg_batch": 16, "moving_avg_const": 0.1},
}


def estimate_ranges(
    runs: RunsLike,
    model: ModelLike | None = None,
    *,
    method: str = "minmax",
    corrections: Mapping[str, tuple[float, float]] | None = None,
    **options: Any,
) -> Ranges:
    """One range per tensor by `method`. `corrections` replace some, by tensor name or key.

    "percentile" is ONE's: it is taken over the per-run extremes, not over all values.
    """
    settings = method_options(method, options)
    loaded = load_runs(runs, model)
    minima, maxima = _estimate(loaded, method, settings)
    ranges = Ranges(
        loaded.tensors, minima, maxima, method, settings, len(loaded), loaded.model_digest
    )
    return correct(ranges, corrections or {})


def method_options(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    one_of("method", method, METHODS)
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in METHODS[method]:
            owners = " or ".join(other for other in METHODS if name in METHODS[other])
            hint = f"Choose the method {owners}." if owners else "Leave it out."
            raise CalispanError(f"The method {method} has no option {name}. {hint}")
        most = {"min_percentile": 100, "max_percentile": 100, "moving_avg_const": 1}.get(name)
        if most and not 0 <= value <= most:
            raise CalispanError(f"{name} must be from 0 to {most}, not {value}.")
    at_least(1, moving_avg_batch=given.get("moving_avg_batch"))
    return {**METHODS[method], **given}


def _estimate(runs: Runs, method: str, options: Mapping[str, Any]) -> tuple[Table, Table]:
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
