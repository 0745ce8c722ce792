"""Estimate one range per tensor from recorded runs, with no inference."""

from collections.abc import Iterator, Mapping
from typing import Any

from calispan.pipeline.publishing.results import RunsLike, load_runs
from calispan.tasks.backends import ModelLike
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.core.runs import Runs, listed_rows, take_rows
from calispan.tasks.core.selection import Indices, parse_indices
from calispan.tasks.methods import HISTOGRAM_METHODS
from calispan.tasks.methods.estimate import estimate, method_options


def estimate_ranges(
    runs: RunsLike,
    model: ModelLike | None = None,
    *,
    method: str = "minmax",
    exclude: Indices = (),
    corrections: Mapping[str, tuple[float, float]] | None = None,
    **options: Any,
) -> Ranges:
    """One range per tensor by `method`. `corrections` replace some, by tensor name or key.

    "percentile" is ONE's: it is taken over the per-run extremes, not over all values.
    `exclude` leaves out the runs of these samples.
    """
    method_options(method, options)
    loaded = load_runs(runs, model)
    exclude = list(exclude) if isinstance(exclude, Iterator) else exclude  # It is read twice.
    if parse_indices(exclude):
        if method in HISTOGRAM_METHODS:
            raise CalispanError(
                f"Histograms are sums over all samples, so {method} cannot leave any out. "
                "Record again with `calispan record --exclude`."
            )
        loaded = _without(loaded, exclude)
    return correct(estimate(loaded, method, **options), corrections or {})


def _without(runs: Runs, exclude: Indices) -> Runs:
    excluded = listed_rows(runs, exclude)
    if excluded.all():
        raise CalispanError("Every run is excluded. Keep at least one.")
    return take_rows(runs, ~excluded)
