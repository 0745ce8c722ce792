"""Each run's range as a quantizer sees it, in blocks of tensors that are cheap to sort."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs

Floats = NDArray[np.floating[Any]]
_BLOCK_CELLS = 2**22


class Spans(NamedTuple):
    """Tensors by runs: how far each run reaches below and above zero. NaN if unobserved.

    Every quantizer widens a range to hold zero, so a range's width is the sum of the two.
    """

    below: Floats
    above: Floats

    def finite(self) -> "Spans":
        """Without the infinite ends, which no range can cover."""
        return Spans(*(np.where(np.isinf(side), np.nan, side) for side in self))

    def of(self, runs: NDArray[np.bool_]) -> "Spans":
        return self if runs.all() else Spans(*(side.compress(runs, axis=1) for side in self))

    def active(self) -> "Spans":
        """Without the runs that are all zero, which are exact under any scale."""
        idle = (self.below == 0) & (self.above == 0)
        return Spans(*(np.where(idle, np.nan, side) for side in self))

    def quantiles(self, shares: Sequence[float]) -> "Spans":
        """Shares by tensors. Rounded down to a real run, so the extreme leaks into no other."""
        sides = []
        for side in self:
            ordered = np.sort(side)  # NaN goes last.
            last = np.maximum(np.count_nonzero(~np.isnan(side), axis=1) - 1, 0)
            places = np.outer(shares, last).astype(int)
            sides.append(ordered[np.arange(len(side)), places].astype(float))
        return Spans(*sides)

    def extremes(self) -> "Spans":
        return Spans(*(np.fmax.reduce(side, axis=-1, initial=np.nan) for side in self))

    @property
    def width(self) -> Floats:
        return np.add(self.below, self.above, dtype=float)


def medians(table: Floats) -> Floats:
    """Of each row's known values, or NaN if it has none."""
    known = np.count_nonzero(~np.isnan(table), axis=1)
    return np.asarray(np.sort(table)[np.arange(len(table)), np.maximum(known - 1, 0) // 2], float)


def spans_of(runs: Runs, columns: slice | NDArray[np.intp]) -> Spans:
    low, high = (table[:, columns].T for table in (runs.minima, runs.maxima))
    return Spans(np.maximum(-low, 0, order="C"), np.maximum(high, 0, order="C"))


def column_blocks(*recordings: Runs) -> Iterator[slice]:
    step = max(1, _BLOCK_CELLS // max(map(len, recordings)))
    return (slice(start, start + step) for start in range(0, len(recordings[0].tensors), step))


def bits(wide: Floats, narrow: Floats) -> Floats:
    """The resolution that the wider range costs; NaN where the narrow one is empty."""
    return np.log2(np.maximum(wide / np.where(narrow > 0, narrow, np.nan), 1))
