"""Which channels can be scaled at no cost: the layer that makes them and those that read them
undo it in their weights, and every operator in between lets a positive factor through.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.graph.layers import Tunable

Numbers = NDArray[np.intp]


class TiedChannels:
    """Numbers every channel. Channels with one number must share a factor; number 0 must keep 1."""

    def __init__(self, graph: Graph, layers: Mapping[str, Tunable]) -> None:
        self._graph, self._parents = graph, [0]
        self.axes: dict[str, int] = {}
        """Each tensor's channel axis, counted from the end."""
        self._numbers: dict[str, Numbers] = {}
        for operator in graph.operators:
            layer = layers.get(operator.name)
            passed = self._layer(layer) if layer else self._between(operator)
            for name in operator.inputs:
                if name not in passed and operator.kind is not Kind.MEASURE:
                    self._pin(name)
            if operator.clamps:
                self._pin(operator.name)
        for name in graph.outputs:
            self._pin(name)
        roots = np.array([self._root(number) for number in range(len(self._parents))])
        self.count = len(roots)
        self.numbers = {name: roots[own] for name, own in self._numbers.items()}

    def _layer(self, layer: Tunable) -> list[str]:
        self._numbers[layer.name] = self._fresh(layer.outputs)
        rank = len(layer.patches.kernel) + 2
        self.axes[layer.name] = _from_end(layer.output_axis, rank)
        along = self.axes.get(layer.source) == _from_end(layer.patches.axis, rank)
        return [layer.source] if along else []

    def _between(self, operator: Operator) -> list[str]:
        """Returns the inputs whose factors pass through it."""
        data = list(
            operator.inputs if operator.kind in (Kind.ADD, Kind.CONCAT) else operator.inputs[:1]
        )
        if not data or not all(name in self._numbers for name in data) or any(operator.outputs[1:]):
            return []
        if len({self.axes[name] for name in data}) > 1:
            return []
        found = self._through(operator, [self._numbers[name] for name in data], self.axes[data[0]])
        if found is None:
            return []
        self._numbers[operator.name], self.axes[operator.name] = found
        return [name for name in data if name not in operator.inputs[len(data) :]]

    def _through(
        self, operator: Operator, given: list[Numbers], axis: int
    ) -> tuple[Numbers, int] | None:
        before, after = (
            self._graph.type_of(name).shape for name in (operator.inputs[0], operator.name)
        )
        kind, first, rank = operator.kind, given[0], len(before or ())
        if kind is Kind.SLOPED or operator.op_type.upper() == "RELU":
            return first, axis
        if kind is Kind.ADD and len(first) == len(given[-1]):
            self._tie(first, given[-1])
            return first, axis
        if before is None or after is None:
            return None
        if (
            kind is Kind.POOL
            and _from_end(operator.axis, rank) == axis
            and before[axis] == after[axis]
        ):
            return first, axis
        if kind is Kind.CONCAT and len(after) == rank and _from_end(operator.axis, rank) == axis:
            return np.concatenate(given), axis
        if kind is Kind.PAD and operator.pads and min(operator.pads[axis]) >= 0:
            ahead, behind = map(self._fresh, operator.pads[axis])
            return np.concatenate([ahead, first, behind]), axis
        if kind is Kind.MEAN and operator.axes:
            gone = [_from_end(each, rank) for each in operator.axes]
            later = 0 if len(after) == rank else sum(each > axis for each in gone)
            return None if axis in gone else (first, axis + later)
        if (
            kind is Kind.RESHAPE
            and set(before[rank + axis + 1 :]) <= {1}
            and after[-1:] == (len(first),)
        ):
            return first, -1
        return None

    def _fresh(self, count: int) -> Numbers:
        start = len(self._parents)
        self._parents += range(start, start + count)
        return np.arange(start, start + count)

    def _pin(self, name: str) -> None:
        if name in self._numbers:
            self._tie(self._numbers[name], np.zeros_like(self._numbers[name]))

    def _tie(self, first: Numbers, second: Numbers) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self._parents[high] = low

    def _root(self, number: int) -> int:
        while self._parents[number] != number:
            self._parents[number] = self._parents[self._parents[number]]
            number = self._parents[number]
        return number


def _from_end(axis: int, rank: int) -> int:
    return axis if axis < 0 else axis - rank
