"""Plan the fewest reductions that give each tensor's extremes, and that cannot miss a NaN.

A runtime's minimum and maximum can hide a NaN, so a sum goes with them as a guard. But most
operators cannot make a NaN from inputs that are *tame*: finite and far from overflowing. Their
outputs need no guard. The first wild tensor of a run therefore always shows, in its guard or in its
extremes. The run is then repeated with that tensor as a suspect, which gives its readers guards.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import TAME_BELOW
from calispan.tasks.core.statistic import Repeats


class Step(NamedTuple):
    """How one observed tensor is made."""

    inputs: tuple[Hashable, ...] = ()
    """The activations that it reads."""
    stays_tame: bool = False
    """Whether it holds no NaN if those are tame. Its weights have been checked."""
    moves: bool = False
    """Whether it only rearranges its one input."""
    steady: bool = False
    """Whether it is the same in every run, as weights are."""
    monotonic: tuple[np.ufunc, float] | None = None
    """The exact float32 operation that it is of its one input and a number, if any."""
    joins: bool = False
    """Whether it holds all the values of its inputs, and no others."""
    pads: bool = False
    """Whether it holds those, and zeros."""


RELU = (np.maximum, 0)
_Round = Callable[[NDArray[np.float32]], None]


class ReductionPlan:
    def __init__(
        self,
        steps: Mapping[Hashable, Step],
        order: Sequence[Hashable],
        suspects: Collection[Hashable],
    ) -> None:
        """`steps` are in the order of running, and results are in that of `order`."""
        self.reduced: list[Hashable] = []
        self.guarded: list[Hashable] = []
        self.twins: dict[Hashable, Hashable] = {}
        """For a tensor that only rearranges another, that one."""
        self._steady = [name for name, step in steps.items() if step.steady]
        self._rectifiers: dict[Hashable, Hashable] = {}
        depths: dict[Hashable, int] = {}
        rounds, joins = defaultdict(list), defaultdict(list)
        for name, step in steps.items():
            known = all(x in depths for x in step.inputs)
            trusted = known and not any(x in suspects for x in (name, *step.inputs))
            depths[name] = 0
            if step.moves and known:
                self.twins[name] = self.twins.get(step.inputs[0], step.inputs[0])
                depths[name] = depths[step.inputs[0]]
            elif step.monotonic and trusted:
                depths[name] = 1 + depths[step.inputs[0]]
                rounds[depths[name], step.monotonic[0]].append(name)
                source = self.twins.get(step.inputs[0], step.inputs[0])
                is_own = steps[source].monotonic != RELU and not steps[source].steady
                if step.monotonic == RELU and is_own:
                    self._rectifiers.setdefault(source, name)
            elif (step.joins or step.pads) and trusted:
                depths[name] = 1 + max(depths[x] for x in step.inputs)
                joins[depths[name]].append(name)
            else:
                self.reduced.append(name)
                self.guarded += [] if step.stays_tame and trusted else [name]

        places = {name: place for place, name in enumerate(order)}

        def where(names: Iterable[Hashable]) -> NDArray[np.intp]:
            return np.array([places[name] for name in names], np.intp)

        self._width = len(order) + 1
        direct = where(self.reduced)
        self._cells = np.concatenate(
            [direct, direct + self._width, where(self.guarded) + 2 * self._width]
        )
        self._copies = where(self.twins.get(name, name) for name in order)
        found: list[tuple[int, _Round]] = []
        for (depth, operation), names in rounds.items():
            sources = self._copies[where(steps[name].inputs[0] for name in names)]
            numbers = np.array([each[1] for x in names if (each := steps[x].monotonic)], np.float32)
            found.append((depth, partial(_apply, operation, numbers, sources, where(names))))
        for depth, names in joins.items():
            # Zero stands in a column of its own, after the others.
            parts = [[*self._copies[where(steps[x].inputs)], *[-1] * steps[x].pads] for x in names]
            starts = np.cumsum([0, *map(len, parts[:-1])])
            found.append((depth, partial(_join, np.concatenate(parts), starts, where(names))))
        self._rounds = [each for _, each in sorted(found, key=lambda item: item[0])]

    def repeats(self, names: Mapping[int, Hashable]) -> Repeats:
        """`names` has each column's name in the steps."""
        columns = {name: column for column, name in names.items()}
        twins = {columns[name]: columns[source] for name, source in self.twins.items()}
        rectified = {columns[name]: columns[source] for source, name in self._rectifiers.items()}
        return Repeats(twins, frozenset(columns[name] for name in self._steady), rectified)

    def completed(self, packed: NDArray[np.float32]) -> NDArray[np.float32]:
        """From the minima and maxima of `reduced` and the sums of `guarded`, all three for all."""
        rows = np.zeros((3, self._width), np.float32)
        rows.put(self._cells, packed)
        if self._rounds:
            with np.errstate(all="ignore"):
                for derive in self._rounds:
                    derive(rows)
        return rows.take(self._copies, axis=1)


def _apply(operation: np.ufunc, numbers: Any, sources: Any, places: Any, rows: Any) -> None:
    rows[:2, places] = np.sort(operation(rows[:2, sources], numbers), axis=0)


def _join(sources: Any, starts: Any, places: Any, rows: Any) -> None:
    rows[0, places] = np.minimum.reduceat(rows[0, sources], starts)
    rows[1, places] = np.maximum.reduceat(rows[1, sources], starts)


def is_tame(weights: NDArray[Any]) -> bool:
    if weights.dtype.kind != "f" or not weights.size:
        return weights.dtype.kind in "biu"
    return bool(float(weights.min()) > -TAME_BELOW and float(weights.max()) < TAME_BELOW)
