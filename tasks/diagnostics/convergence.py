"""Whether more data would help: how ranges settle, and how often held-out runs would clip.

Whatever the distribution, a new run passes the extreme of n others once in n + 1 times. So the
verdict looks at how far runs pass it, and at how much ranges still grow.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.spans import Floats, Spans
from calispan.tasks.support.text_table import Row

ENOUGH_RUNS, MOST_GROWTH, MOST_CLIPPED = 100, 0.1, 0.02
MARGIN = 0.1
"""A run clips badly if it passes a range by this share of the range's width."""
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 2000
_CELLS_TO_VISIT, _FEWEST_ORDERS, _MOST_ORDERS = 2e8, 3, 32
_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class Convergence:
    verdict: str
    """"enough" or "more data"."""
    runs: int
    growth: float | None
    """How much the last doubling of the data widened ranges, at the 90th percentile of tensors."""
    clipped: float | None
    """The share of held-out runs that pass some tensor's range."""
    clipped_badly: float | None
    curve: list[Row]


def measure_convergence(runs: Runs, rows: NDArray[np.intp]) -> Convergence:
    """Averages over seeded random orders of these rows, since data is often sorted."""
    held = min(math.ceil(len(rows) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    pool = len(rows) - held
    if pool < 2:
        return Convergence("more data", len(rows), None, None, None, [])
    sizes = [pool >> halvings for halvings in reversed(range(pool.bit_length()))]
    orders = int(np.clip(_CELLS_TO_VISIT // runs.minima.size, _FEWEST_ORDERS, _MOST_ORDERS))
    random = np.random.default_rng(0)
    trials = [_trial(runs, random.permutation(rows), sizes) for _ in range(orders)]
    shares, clipping = (np.mean(part, axis=0) for part in zip(*trials, strict=True))
    curve = [
        {
            "runs": size,
            "median_width": float(np.median(share)),
            "slowest_width": float(np.quantile(share, 0.1)),
            "clipped": float(at_all),
            "clipped_badly": float(badly),
        }
        for size, share, (at_all, badly) in zip(sizes, shares, clipping, strict=True)
    ]
    growth = float(np.quantile(shares[-1] / np.maximum(shares[-2], 1e-9), 0.9)) - 1
    at_all, badly = clipping[-1].tolist()
    settled = len(rows) >= ENOUGH_RUNS and growth <= MOST_GROWTH and badly <= MOST_CLIPPED
    verdict = "enough" if settled else "more data"
    return Convergence(verdict, len(rows), max(growth, 0), at_all, badly, curve)


def _trial(runs: Runs, order: NDArray[np.intp], sizes: list[int]) -> tuple[Floats, Floats]:
    """At each size: every tensor's share of its final width, and the two shares that clip."""
    steps = [_reach(runs, order[a:b]) for a, b in pairwise([0, *sizes, len(order)])]
    reach = Spans(*np.fmax.accumulate(steps).transpose(1, 0, 2))
    widths = reach.width
    shares = np.divide(widths, widths[-1], out=np.ones_like(widths), where=widths[-1] > 0)
    low, high = (_finite(table[order[sizes[-1] :]]) for table in (runs.minima, runs.maxima))
    clipping = [
        [
            ((low < -below - margin) | (high > above + margin)).any(axis=1).mean()
            for margin in (0, MARGIN * width)
        ]
        for below, above, width in zip(*reach, widths[:-1], strict=False)
    ]
    return shares[:-1], np.array(clipping)


def _reach(runs: Runs, rows: NDArray[np.intp]) -> Floats:
    """How far these runs reach below and above zero, as two rows."""
    reach = np.zeros((2, len(runs.tensors)))
    for part in np.array_split(np.sort(rows), 1 + len(rows) * len(runs.tensors) // _BLOCK_CELLS):
        low = np.fmin.reduce(_finite(runs.minima[part]), initial=0)
        reach = np.maximum(reach, [-low, np.fmax.reduce(_finite(runs.maxima[part]), initial=0)])
    return reach


def _finite(copy: Floats) -> Floats:
    copy[np.isinf(copy)] = np.nan
    return copy
