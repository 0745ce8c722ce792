"""Each tensor's minimum and maximum in each run, which every result format holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import exact_extremes
from calispan.tasks.core.runs import Runs, origins_of
from calispan.tasks.core.statistic import Arrays, Observation, Statistic, Variable
from calispan.tasks.graph import Graph
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.support.lazy import Lazy

# A count of -1 means that the format did not keep it.
_ENDS, _COUNTS = ("min", "max"), ("nonfinite", "masked")
_TABLES = _ENDS + _COUNTS


@dataclass(frozen=True, eq=False)
class Extremes:
    tables: Arrays

    reads_derived: ClassVar[bool] = False
    is_large: ClassVar[bool] = False

    @classmethod
    def collector(
        cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]
    ) -> "_Collector":
        return _Collector(len(tensors))

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        whole = cls.from_state({n: np.concatenate([p.tables[n] for p in parts]) for n in _ENDS})
        start = 0
        for part in parts:
            stop = start + len(part.tables["min"])
            for name, counts in part._counts().items():
                whole.tables[name][start:stop] = counts
            start = stop
        return whole

    def of_runs(self, rows: Any) -> Self:
        return type(self)({name: table[rows] for name, table in self.tables.items()})

    def of_tensors(self, columns: Sequence[int]) -> Self:
        tables = {}
        for name, table in self.tables.items():
            tables[name] = np.empty((len(table), len(columns)), table.dtype)
            if table.shape[1]:
                np.take(table, columns, axis=1, out=tables[name], mode="wrap")
            tables[name][:, np.less(columns, 0)] = np.nan if name in _ENDS else -1
        return type(self)(tables)

    def state(self) -> Arrays:
        return {name: self.tables[name] for name in _ENDS} | self._counts()

    @classmethod
    def from_state(cls, state: Arrays) -> Self:
        zeros = partial(np.zeros, state["min"].shape, np.int32)
        return cls({name: state[name] if name in state else zeros() for name in _TABLES})

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        tables = {**self.tables, "observed": ~np.isnan(self.tables["min"])}
        return {name: Variable(("run", "tensor"), table) for name, table in tables.items()}

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self:
        return cls(Lazy({name: partial(stored.__getitem__, name) for name in _TABLES}))

    def _counts(self) -> dict[str, NDArray[Any]]:
        """Counts are nearly always zero, and pages that are never written take no memory."""
        return {name: self.tables[name] for name in _COUNTS if self.tables[name].any()}


class _Collector:
    def __init__(self, tensors: int) -> None:
        self._tensors, self.reads = tensors, range(0)
        self._minima: list[NDArray[np.float32]] = []
        self._maxima: list[NDArray[np.float32]] = []
        self._counts: dict[tuple[int, int], NDArray[np.int64]] = {}
        self._rows = 0

    def add(self, observation: Observation) -> None:
        minima, maxima, columns = observation.minima, observation.maxima, observation.columns
        self._rows += 0 if observation.continues else observation.samples
        if observation.doubtful:
            minima, maxima = minima.copy(), maxima.copy()
        for sample, column in observation.doubtful:
            place = sample, columns[column] if columns else column
            minima[place], maxima[place], *counts = exact_extremes(
                observation.values(sample, column)
            )
            cell = self._rows - observation.samples + sample, column
            self._counts[cell] = np.add(counts, self._counts.get(cell, 0))
        for rows, found, widen in (
            (self._minima, minima, np.fmin),
            (self._maxima, maxima, np.fmax),
        ):
            if columns is None:
                rows.append(found)
                continue
            if not observation.continues:
                rows.append(np.full((1, self._tensors), np.nan, np.float32))
            widen.at(rows[-1][0], list(columns), found[0])

    def drain(self) -> Extremes:
        ends = {"min": np.concatenate(self._minima), "max": np.concatenate(self._maxima)}
        found = Extremes.from_state(ends)
        for cell, counts in self._counts.items():
            for name, count in zip(_COUNTS, counts, strict=True):
                found.tables[name][cell] = min(count, np.iinfo(np.int32).max)
        for table in ends.values():
            table += 0  # Turns -0.0 into 0.0: which of them a reduction gives depends on its order.
        self._minima, self._maxima, self._counts, self._rows = [], [], {}, 0
        return found


STATISTIC: type[Statistic] = Extremes


def blank_runs(
    tensors: Sequence[Tensor],
    samples: Sequence[int] | NDArray[np.int64],
    dataset: str = "",
    model_digest: str = "",
    counted: bool = True,
) -> Runs:
    """Runs with nothing observed yet, for their maker to fill in."""
    shape = (len(samples), len(tensors))
    state: dict[str, NDArray[Any]] = {name: np.full(shape, np.nan, np.float32) for name in _ENDS}
    if not counted:
        state |= dict.fromkeys(_COUNTS, np.broadcast_to(np.int32(-1), shape))
    origins = origins_of(samples, dataset, model_digest)
    return Runs(tuple(tensors), origins, {"extremes": Extremes.from_state(state)})


def bare_runs(tensors: Sequence[Tensor], count: int, path: str, model_digest: str = "") -> Runs:
    """Blank runs for ONE's formats, which keep neither counts nor origins."""
    return blank_runs(tensors, np.arange(count), path, model_digest, counted=False)


def envelope(runs: Runs) -> Runs:
    """One column per operator, spanning all of its outputs, as ONE's formats hold it."""
    entries = [tensor.key.entry for tensor in runs.tensors]
    firsts = [i for i, entry in enumerate(entries) if i == 0 or entry != entries[i - 1]]
    tables = dict(runs.statistics["extremes"].tables)
    if len(firsts) < len(entries):
        for name, combine in zip(_TABLES, (np.fmin, np.fmax, np.maximum, np.maximum), strict=True):
            tables[name] = combine.reduceat(tables[name], firsts, axis=1)
    tensors = tuple(Tensor(entries[i]) for i in firsts)
    return Runs(tensors, runs.origins, {"extremes": Extremes(tables)})
