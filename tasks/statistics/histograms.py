"""Histograms of all values, whose bins are fixed in advance so that merging is addition.

A value's bin is the top 16 bits of its float32 form: the sign, the exponent and 7 bits of the
fraction. NaN, infinities and -FLT_MAX are not counted, and -0.0 counts as 0.0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BINS = 2**16
NEGATIVE = 2**15
"""The sign's bit in a bin's number."""


class Distribution(NamedTuple):
    """One tensor's occupied bins, in rising order of value."""

    lower: NDArray[np.float64]
    upper: NDArray[np.float64]
    counts: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Histograms:
    """The occupied bins of every tensor. A cell is `column * BINS + bin`, and cells rise."""

    cells: NDArray[np.int64]
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls) -> "Histograms":
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def __add__(self, other: "Histograms") -> "Histograms":
        cells = np.concatenate([self.cells, other.cells])
        order = np.argsort(cells, kind="stable")  # On two sorted halves, this is one merge.
        cells, counts = cells[order], np.concatenate([self.counts, other.counts])[order]
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        return Histograms(cells[firsts], np.add.reduceat(counts, firsts))

    def of(self, column: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """One tensor's occupied bins, and their counts."""
        start, stop = np.searchsorted(self.cells, [column * BINS, (column + 1) * BINS])
        return self.cells[start:stop] % BINS, self.counts[start:stop]

    def take(self, columns: Sequence[int]) -> "Histograms":
        """These columns, numbered anew. Column -1 is an empty one."""
        parts = [self.of(column) for column in columns] or [self.of(-1)]
        cells = [bins + column * BINS for column, (bins, _) in enumerate(parts)]
        return Histograms(np.concatenate(cells), np.concatenate([counts for _, counts in parts]))

    def used_bins(self) -> NDArray[np.intp]:
        """The bins that some tensor uses, in rising order of value."""
        bins = np.flatnonzero(np.bincount(self.cells % BINS, minlength=1))
        return bins[np.argsort(bin_edges(bins)[0])]

    def table(self, columns: Sequence[int], bins: NDArray[np.intp]) -> NDArray[np.int64]:
        """These columns by these bins, which must include all that they use."""
        places = np.zeros(BINS, int)
        places[bins] = np.arange(len(bins))
        part, table = self.take(columns), np.zeros((len(columns), len(bins)), np.int64)
        table[part.cells // BINS, places[part.cells % BINS]] = part.counts
        return table

    def distribution(self, column: int, minimum: float, maximum: float) -> Distribution:
        """The tensor's exact extremes narrow its outermost bins."""
        bins, counts = self.of(column)
        lower, upper = bin_edges(bins)
        order = np.argsort(lower)
        lower, upper = (np.clip(edges[order], minimum, maximum) for edges in (lower, upper))
        return Distribution(lower, upper, counts[order])


def bin_edges(bins: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The lowest and highest float32 in each bin. Bin 0 stands for exactly zero."""
    bits = bins.astype(np.uint32) << 16
    inner, outer = (x.view(np.float32).astype(float) for x in (bits, bits | np.uint32(0xFFFF)))
    outer[bins == 0] = 0
    return np.minimum(inner, outer), np.maximum(inner, outer)
