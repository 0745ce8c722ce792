"""Each channel's minimum, maximum, mean and variance over all samples.

Only finite values other than -FLT_MAX count, each with equal weight. Sums are kept in fixed
point, so that no order or grouping of the samples can change a bit of the result.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import as_float32
from calispan.tasks.core.runs import Channels
from calispan.tasks.core.statistic import Arrays, Observation, Statistic, Variable
from calispan.tasks.graph import Graph
from calispan.tasks.graph.channel_axes import channel_axes
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.statistics import fixed_point
from calispan.tasks.statistics.reader import Reader

_NO_AXIS = -1
# Below this share of the mean square, subtracting in float64 would lose the variance's digits.
_CANCELLATION = 1e-4


class _Figures(NamedTuple):
    """One entry per channel. The two sums are of the values, and of their squares."""

    counts: NDArray[np.int64]
    minima: NDArray[np.float32]
    maxima: NDArray[np.float32]
    tops: NDArray[np.int8]
    digits: NDArray[np.int64]

    @classmethod
    def empty(cls, channels: int) -> "_Figures":
        ends = np.full((2, channels), np.nan, np.float32)
        return cls(np.zeros(channels, np.int64), ends[0], ends[1], *fixed_point.zeros(channels, 2))

    def take(self, places: slice) -> "_Figures":
        return _Figures(*(values[places] for values in self))  # type: ignore[arg-type]


_Piece = tuple[int, _Figures]
"""Some samples of one tensor: their channel axis, and their figures."""


@dataclass(frozen=True, eq=False)
class PerChannel:
    axes: NDArray[np.int32]
    sizes: NDArray[np.int64]
    """How many channels each tensor has. They follow one another in `figures`."""
    figures: _Figures

    reads_derived: ClassVar[bool] = True
    is_large: ClassVar[bool] = False

    @property
    def tables(self) -> Arrays:
        return {}

    @classmethod
    def collector(
        cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]
    ) -> "ChannelCollector":
        model = graph()
        if model is None:
            return ChannelCollector([-1] * len(tensors))
        axes, names = channel_axes(model), list(map(model.name_of, tensors))
        wanted = cls.wanted(model)
        reads = None if wanted is None else {i for i, name in enumerate(names) if name in wanted}
        return ChannelCollector([axes.get(name, -1) for name in names], reads)

    @classmethod
    def wanted(cls, graph: Graph) -> Collection[str] | None:
        """The tensors that it is kept for, if not all."""
        return None

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        columns = range(len(parts[0].sizes))
        return cls.of_pieces([part._piece(column) for part in parts] for column in columns)

    @classmethod
    def of_pieces(cls, tensors: Iterable[Iterable[_Piece]]) -> Self:
        pieces = list(map(_joined, tensors))
        every = [_Figures.empty(0), *(figures for _, figures in pieces)]
        return cls(
            np.array([axis for axis, _ in pieces], np.int32),
            np.array([len(figures.counts) for _, figures in pieces], np.int64),
            _Figures(*map(np.concatenate, zip(*every, strict=True))),
        )

    def of_runs(self, rows: Any) -> None:
        return None

    def of_tensors(self, columns: Sequence[int]) -> Self:
        return self.of_pieces([self._piece(column)] if column >= 0 else [] for column in columns)

    def state(self) -> Arrays:
        return {"axes": self.axes, "sizes": self.sizes, **self.figures._asdict()}

    @classmethod
    def from_state(cls, state: Arrays) -> Self:
        return cls(state["axes"], state["sizes"], _Figures(*(state[x] for x in _Figures._fields)))

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        figures, along = self.figures, ("channel",)
        means, variances = _moments(figures)
        owners = np.array([tensor.label for tensor in tensors], object).repeat(self.sizes)
        places = np.arange(len(owners)) - self._starts[:-1].repeat(self.sizes)
        return {
            "channel_axis": Variable(("tensor",), self.axes),
            "channels": Variable(("tensor",), self.sizes),
            "channel_tensor": Variable(along, owners, is_coordinate=True),
            "channel_index": Variable(along, places, is_coordinate=True),
            "channel_count": Variable(along, figures.counts),
            "channel_min": Variable(along, figures.minima),
            "channel_max": Variable(along, figures.maxima),
            "channel_mean": Variable(along, means),
            "channel_variance": Variable(along, variances),
            "channel_sum_top": Variable((*along, "power"), figures.tops),
            "channel_sum_digits": Variable((*along, "power", "digit"), figures.digits),
        }

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self:
        names = ("count", "min", "max", "sum_top", "sum_digits")
        figures = _Figures(*(stored[f"channel_{name}"] for name in names))
        return cls(stored["channel_axis"], stored["channels"], figures)

    def of(self, column: int) -> Channels:
        axis, figures = self._piece(column)
        figures = figures if len(figures.counts) else _Figures.empty(1)
        ends = figures.minima.copy(), figures.maxima.copy()
        return Channels(None if axis == _NO_AXIS else axis, *ends, *_moments(figures))

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.append(0, np.cumsum(self.sizes))

    def _piece(self, column: int) -> _Piece:
        return int(self.axes[column]), self.figures.take(slice(*self._starts[column : column + 2]))


class ChannelCollector:
    def __init__(self, axes: Sequence[int], reads: Collection[int] | None = None) -> None:
        from calispan.tasks.statistics.channel_sums import add_sample  # Numba is slow to import.

        self._add_sample, self._axes = add_sample, axes
        self._reader, self.reads = Reader(len(axes)), range(len(axes)) if reads is None else reads
        self._found: list[dict[tuple[int, int], _Figures]] = [{} for _ in axes]

    def add(self, observation: Observation) -> None:
        doubtful = set(observation.doubtful)
        for column in (x for x in self._reader.columns(observation) if x in self.reads):
            for sample in range(observation.samples):
                tame = (sample, column) not in doubtful
                self.add_values(column, observation.values(sample, column), tame)

    def add_values(self, column: int, values: NDArray[Any], tame: bool) -> None:
        found, axis, shape = self._found[column], self._axes[column], values.shape
        axis = axis % len(shape) if -len(shape) <= axis < len(shape) else len(shape) - 1
        layout = (axis, shape[axis] if shape else 1)
        if layout not in found:
            found[layout] = _Figures.empty(layout[1])
        if values.size:
            flat = as_float32(values).ravel()
            flat.flags.writeable = False  # One array type, so one compilation.
            self._add_sample(flat, math.prod(shape[axis + 1 :]), tame, *found[layout])

    def drain(self) -> PerChannel:
        found, self._found = self._found, [{} for _ in self._axes]
        for each, times in zip(found, self._reader.drain(), strict=True):
            for figures in each.values() if times > 1 else ():
                figures.counts[:] *= times
                figures.digits[:] *= times
        return PerChannel.of_pieces([(axis, x) for (axis, _), x in each.items()] for each in found)


STATISTIC: type[Statistic] = PerChannel


def _joined(pieces: Iterable[_Piece]) -> _Piece:
    """Where the pieces differ in their channels, all values go into one."""
    pieces = [(axis, figures) for axis, figures in pieces if len(figures.counts)]
    layouts = {(axis, len(figures.counts)) for axis, figures in pieces}
    if not layouts:
        return _NO_AXIS, _Figures.empty(0)
    axis, channels = layouts.pop() if len(layouts) == 1 else (_NO_AXIS, 1)
    counts, minima, maxima, tops, digits = (
        np.concatenate(arrays).reshape(-1, channels, *arrays[0].shape[1:])
        for arrays in zip(*(figures for _, figures in pieces), strict=True)
    )
    ends = np.fmin.reduce(minima) + 0, np.fmax.reduce(maxima) + 0  # Adding zero turns -0 into 0.
    return axis, _Figures(counts.sum(axis=0), *ends, *fixed_point.total(tops, digits))


def _moments(figures: _Figures) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    counts = np.where(figures.counts > 0, figures.counts, np.nan)
    means, squares = fixed_point.approximate(figures.tops, figures.digits).T / counts
    single = figures.minima == figures.maxima
    variances = np.where(single, 0, squares - means**2)
    for channel in np.flatnonzero((variances < _CANCELLATION * squares) & ~single):
        sums = map(fixed_point.exact, figures.tops[channel], figures.digits[channel])
        mean, square = (value / Fraction(int(figures.counts[channel])) for value in sums)
        variances[channel] = max(0, square - mean**2)
    return np.where(single, figures.minima, means), variances
