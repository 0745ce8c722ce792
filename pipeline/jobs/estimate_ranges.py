"""Estimate one range per tensor from recorded runs, with no inference."""

from collections.abc import Iterator, Mapping
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.publishing.results import RunsLike, load_stream
from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.core.runs import listed_rows, take_rows
from calispan.tasks.core.selection import Indices, among, parse_indices
from calispan.tasks.core.stream import Stream, block_rows
from calispan.tasks.frontends import ModelLike
from calispan.tasks.methods import HISTOGRAM_METHODS, MethodOptions, choose_method
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.methods.streaming import estimate_streaming
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.support.python_terms import public


@public
def estimate_ranges(
    runs: RunsLike,
    model: ModelLike | None = None,
    *,
    method: str = "minmax",
    exclude: Indices = (),
    exclude_runs: Indices = (),
    corrections: Mapping[str, tuple[float, float]] | None = None,
    **options: Unpack[MethodOptions],
) -> Ranges:
    """Estimate one range per tensor, with no inference.

    Args:
        runs: A recording, or its file.
        model: The recorded model, which names the tensors of ONE's formats.
        method: "minmax", "percentile", "moving-average", "mse", "entropy" or "value-percentile".
            "percentile" is ONE's: it is taken over the per-run extremes, not over all values.
        exclude: Samples whose runs are left out, such as [3, 17] or "40-45".
        exclude_runs: Runs to leave out by their place, for a result where samples repeat.
        corrections: The (min, max) to give some tensors instead, by name or key.
        options: The method's own: min_percentile and max_percentile for the two percentiles,
            moving_avg_batch and moving_avg_const, or dtype and symmetric for mse and entropy.
    """
    chosen = choose_method(method, options)
    loaded, kept = load_stream(runs, model), None
    # Each is read twice.
    listed = [list(x) if isinstance(x, Iterator) else x for x in (exclude, exclude_runs)]
    if any(map(parse_indices, listed)):
        if method in HISTOGRAM_METHODS:
            raise CalispanError(
                f"Histograms are sums over all samples, so {method} cannot leave any out. "
                "Record again with `calispan record --exclude`."
            )
        kept = _kept(loaded, *listed)
    if len(loaded.head) < loaded.count and loaded.count > block_rows(len(loaded.head.tensors)):
        return correct(estimate_streaming(loaded, chosen, kept), corrections or {}, strictly=True)
    whole = loaded.whole() if kept is None else take_rows(loaded.whole(), kept)
    return correct(estimate(whole, chosen), corrections or {}, strictly=True)


def _kept(runs: Stream, exclude: Indices, exclude_runs: Indices) -> NDArray[np.bool_]:
    samples = np.concatenate([block.samples for block in runs.blocks()])
    excluded = listed_rows(samples, exclude, "with --exclude-runs")
    excluded |= among(np.arange(runs.count), exclude_runs, runs.count, "this result", "run")
    if excluded.all():
        raise CalispanError("Every run is excluded. Keep at least one.")
    return ~excluded
