"""Which axis of each tensor holds its channels: that of the nearest operator with weights."""

import math
from collections import deque
from collections.abc import Iterator

from calispan.tasks.graph import Graph, Kind, Operator, Shape


def channel_axes(graph: Graph) -> dict[str, int]:
    """Tensors that no such operator reaches are left out. On a tie, the earlier operator wins."""
    layers = {op: layer for op in graph.operators if (layer := graph.layer(op))}
    axes = {op.outputs[0]: layer.output_axis for op, layer in layers.items()}
    for operator, layer in layers.items():
        axes.setdefault(operator.inputs[layer.data], layer.input_axis)
    waiting = deque(name for name in axes if graph.type_of(name).is_float)
    while waiting:
        name = waiting.popleft()
        for operator, other in _neighbours(graph, name):
            if operator not in layers and other not in axes and graph.type_of(other).is_float:
                axis = _follow(graph, operator, name, other, axes[name])
                if axis is not None:
                    axes[other] = axis
                    waiting.append(other)
    return axes


def _neighbours(graph: Graph, name: str) -> Iterator[tuple[Operator, str]]:
    for reader in graph.readers[name]:
        yield from ((reader, other) for other in reader.outputs)
    if maker := graph.makers.get(name):
        yield from ((maker, other) for other in maker.inputs)


def _follow(graph: Graph, operator: Operator, name: str, other: str, axis: int) -> int | None:
    """Where `other` has the axis that `name` has at `axis`, if it has that axis at all."""
    if operator.kind is Kind.TRANSPOSE:
        order = operator.permutation
        if not order or not -len(order) <= axis < len(order):
            return None
        return order.index(axis % len(order)) if other in operator.outputs else order[axis]
    ours, theirs = (graph.type_of(each).shape for each in (name, other))
    if ours is None or theirs is None:
        return None if operator.kind is Kind.RESHAPE else axis
    if not -len(ours) <= axis < len(ours):
        return None
    if len(ours) == len(theirs) and operator.kind is not Kind.RESHAPE:
        return axis
    wanted = _place(ours, axis % len(ours))
    return next((i for i in reversed(range(len(theirs))) if _place(theirs, i) == wanted), None)


def _place(shape: Shape, axis: int) -> tuple[int | None, int, int]:
    """An axis survives a change of shape if it keeps its length and as much before it."""
    before = shape[:axis]
    return shape[axis], math.prod(filter(None, before)), before.count(None)
