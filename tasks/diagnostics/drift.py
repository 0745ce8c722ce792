"""Where two recordings of one model disagree, by more than chance and by enough to matter."""

import numpy as np

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.convergence import MARGIN
from calispan.tasks.diagnostics.spans import Floats, Spans, column_blocks, spans_of
from calispan.tasks.support.text_table import Row, number

LEAST_SHIFT, SAME_FACTOR = 0.1, 1.1
# With fewer runs the test can confirm little, so a tenfold change counts without it.
FEWEST_TO_TEST, _OBVIOUS_RATIO = 20, 10
_FALSE_ALARMS = 0.001
_MOST_TESTED = 4096
# A rare new kind of sample moves no quantile, but it clips far more often than chance allows.
_LEAST_CLIPPED, _TIMES_CHANCE = 0.01, 10


def measure_drift(runs: Runs, other: Runs) -> list[Row]:
    """One row per tensor, the drifted ones first. Both recordings have the same tensors."""
    rows = []
    alpha = _FALSE_ALARMS / (2 * len(runs.tensors))
    bar = most_clipped(runs, other)
    few = min(len(runs), len(other)) < FEWEST_TO_TEST
    for columns in column_blocks(runs, other):
        ours, theirs = (spans_of(each, columns).finite() for each in (runs, other))
        before, after = (spans.quantiles([0.25, 0.5, 0.75]) for spans in (ours, theirs))
        shifts, clipped = _shifts(before, after), _clipped(ours, theirs)
        narrow, wide = np.sort([before.width[1], after.width[1]], axis=0)  # The medians.
        obvious = few & (wide > _OBVIOUS_RATIO * narrow)
        offsets = (after.above[1] - after.below[1] - before.above[1] + before.below[1]) / 2
        with np.errstate(all="ignore"):
            factors, moves = after.width[1] / before.width[1], np.abs(offsets) / narrow
        ends = {
            f"{prefix}{end}": extreme.reduce(each.arrays[end][:, columns])
            for prefix, each in (("", runs), ("other_", other))
            for end, extreme in (("min", np.fmin), ("max", np.fmax))
        }
        for i, tensor in enumerate(runs.tensors[columns]):
            moved = abs(shifts[i]) >= LEAST_SHIFT and (
                obvious[i]
                or any(_differ(x[i], y[i], alpha) for x, y in zip(ours, theirs, strict=True))
            )
            rows.append(
                {
                    **tensor.row(),
                    **{name: number(values[i]) for name, values in ends.items()},
                    "factor": number(factors[i]),
                    "offset": number(offsets[i]),
                    "move": number(moves[i]),
                    "shift": number(shifts[i]),
                    "clipped": float(clipped[i]),
                    "drifted": bool(moved or clipped[i] >= bar),
                }
            )
    return sorted(
        rows, key=lambda r: (not r["drifted"], -_times(r), -abs(r["shift"] or 0) - r["clipped"])
    )


def most_clipped(runs: Runs, other: Runs) -> float:
    """The share of the other's runs from which clipping is drift."""
    return max(_LEAST_CLIPPED, _TIMES_CHANCE / min(len(runs), len(other)))


def times_as_wide(row: Row) -> float:
    """The wider recording's median range over the narrower one's."""
    factor = 1 if row["factor"] is None else row["factor"]
    return float(max(factor, 1 / factor)) if factor else np.inf


def _times(row: Row) -> float:
    """The change that a finding quotes. A move by a whole range counts as twice as wide."""
    return max(SAME_FACTOR, times_as_wide(row), 1 + (row["move"] or 0))


def _shifts(before: Spans, after: Spans) -> Floats:
    """The largest move of either end's quartiles, as a share of the wider usual range."""
    moves = np.concatenate(np.subtract(after, before))
    largest = moves[np.nan_to_num(np.abs(moves)).argmax(axis=0), np.arange(moves.shape[1])]
    width = np.maximum(before.width[-1], after.width[-1])
    return np.asarray(largest / np.where(width == 0, 1, width))


def _clipped(ours: Spans, theirs: Spans) -> Floats:
    reach = ours.extremes()
    below, above = ((side + MARGIN * reach.width)[:, None] for side in reach)
    return np.asarray(((theirs.below > below) | (theirs.above > above)).mean(axis=1))


def _differ(first: Floats, second: Floats, alpha: float) -> bool:
    """The two-sample Kolmogorov-Smirnov test. Only its exact form can judge a handful of runs."""
    from scipy.stats import ks_2samp

    x, y = (v[~np.isnan(v)][:: 1 + len(v) // _MOST_TESTED] for v in (first, second))
    method = "exact" if min(len(x), len(y)) < FEWEST_TO_TEST else "asymp"
    return bool(len(x) and len(y) and ks_2samp(x, y, method=method).pvalue < alpha)
