"""Histograms of all values, whose bins are fixed in advance so that merging is addition.

A value's bin is the top 16 bits of its float32 form: the sign, the exponent and 7 bits of the
fraction. NaN, infinities and -FLT_MAX are not counted, and -0.0 counts as 0.0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.statistic import Arrays, Observation, Statistic, Variable
from calispan.tasks.graph import Graph
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.statistics.reader import Reader

BINS = 2**16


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

    reads_derived: ClassVar[bool] = False
    is_large: ClassVar[bool] = False

    @property
    def tables(self) -> Arrays:
        return {}

    @classmethod
    def collector(
        cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]
    ) -> "_Collector":
        return _Collector(len(tensors))

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        cells = np.concatenate([part.cells for part in parts])
        order = np.argsort(cells, kind="stable")  # On sorted parts, this only merges.
        cells, counts = cells[order], np.concatenate([part.counts for part in parts])[order]
        firsts = np.flatnonzero(np.diff(cells, prepend=-1))
        return cls(cells[firsts], np.add.reduceat(counts, firsts))

    def of_runs(self, rows: Any) -> None:
        return None

    def of_tensors(self, columns: Sequence[int]) -> Self:
        parts = [self.of(column) for column in columns] or [self.of(-1)]
        cells = [bins + column * BINS for column, (bins, _) in enumerate(parts)]
        return type(self)(np.concatenate(cells), np.concatenate([counts for _, counts in parts]))

    def state(self) -> Arrays:
        return {"cells": self.cells, "counts": self.counts}

    @classmethod
    def from_state(cls, state: Arrays) -> Self:
        return cls(state["cells"], state["counts"])

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        """A table over the bins that some tensor uses, in rising order of value."""
        bins = np.flatnonzero(np.bincount(self.cells % BINS, minlength=1))
        bins = bins[np.argsort(bin_edges(bins)[0])]
        places = np.zeros(BINS, int)
        places[bins] = np.arange(len(bins))
        table = np.zeros((len(tensors), len(bins)), np.int64)
        table[self.cells // BINS, places[self.cells % BINS]] = self.counts
        lower, upper = bin_edges(bins)
        return {
            "histogram": Variable(("tensor", "bin"), table),
            "bin": Variable(("bin",), bins.astype(np.uint16), is_coordinate=True),
            "bin_lower": Variable(("bin",), lower.astype(np.float32), is_coordinate=True),
            "bin_upper": Variable(("bin",), upper.astype(np.float32), is_coordinate=True),
        }

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self:
        table, bins = stored["histogram"], stored["bin"]
        columns, places = np.nonzero(table)
        return cls.merged([cls(columns * BINS + bins[places], table[columns, places])])

    def of(self, column: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """One tensor's occupied bins, and their counts."""
        start, stop = np.searchsorted(self.cells, [column * BINS, (column + 1) * BINS])
        return self.cells[start:stop] % BINS, self.counts[start:stop]

    def distribution(self, column: int, minimum: float, maximum: float) -> Distribution:
        """The tensor's exact extremes narrow its outermost bins."""
        bins, counts = self.of(column)
        lower, upper = bin_edges(bins)
        order = np.argsort(lower)
        lower, upper = (np.clip(edges[order], minimum, maximum) for edges in (lower, upper))
        return Distribution(lower, upper, counts[order])


class _Collector:
    """Each column has a second row of counters, for a ReLU's input. That gives both histograms."""

    def __init__(self, tensors: int) -> None:
        from calispan.tasks.statistics.counting import Counter  # Numba is slow to import.

        self._counter, self._reader = Counter(2 * tensors), Reader(tensors)
        self.reads = range(tensors)
        self._twins: dict[int, int] = {}
        self._sources = np.arange(tensors)

    def add(self, observation: Observation) -> None:
        repeats = observation.repeats
        self._twins |= repeats.twins
        derived, rows = repeats.derived, {}
        for column, source in repeats.rectified.items():
            self._sources[column], rows[source] = source, len(self.reads) + column
        for column in self._reader.columns(observation):
            for sample in range(0 if column in derived else observation.samples):
                self._counter.add(rows.get(column, column), observation.values(sample, column))

    def drain(self) -> Histograms:
        parts = [part for each in self._counter.drain() for part in self._unshared(*each)]
        once, times = Histograms.merged(parts), self._reader.drain()
        counted = Histograms(once.cells, once.counts * times[once.cells // BINS])
        columns = [self._twins.get(column, column) for column in range(len(times))]
        return counted.of_tensors(columns) if self._twins else counted

    def _unshared(self, cells: NDArray[np.int64], counts: NDArray[np.int64]) -> list[Histograms]:
        own = np.searchsorted(cells, len(self.reads) * BINS)
        columns, bins = np.divmod(cells[own:] - len(self.reads) * BINS, BINS)
        return [
            Histograms(cells[:own], counts[:own]),
            Histograms(self._sources[columns] * BINS + bins, counts[own:]),
            Histograms(columns * BINS + np.where(bins < BINS // 2, bins, 0), counts[own:]),
        ]


STATISTIC: type[Statistic] = Histograms


def bin_edges(bins: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The lowest and highest float32 in each bin. Bin 0 stands for exactly zero."""
    bits = bins.astype(np.uint32) << 16
    inner, outer = (x.view(np.float32).astype(float) for x in (bits, bits | np.uint32(0xFFFF)))
    outer[bins == 0] = 0
    return np.minimum(inner, outer), np.maximum(inner, outer)
