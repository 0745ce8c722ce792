"""How much of a model's work and weights each operator accounts for."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from calispan.tasks.graph import Graph, Kind, Operator, Shape
from calispan.tasks.graph.edits import InputEdit


@dataclass(frozen=True)
class Costs:
    multiply_adds: Mapping[str, int]
    """By operator, for one sample."""
    weights: Mapping[str, tuple[int, frozenset[str]]]
    """Each float constant's size, and the operators that read it."""

    def multiply_add_share(self, operators: Collection[str]) -> float | None:
        total = sum(self.multiply_adds.values())
        return sum(self.multiply_adds.get(name, 0) for name in operators) / total if total else None

    def with_rotations(self, graph: Graph, inputs: Mapping[str, InputEdit]) -> "Costs":
        """Each is a product in float: its group's size for every value that it is given."""
        added = {}
        for name, edit in inputs.items():
            first = edit.readers[0]
            if edit.rotation and (layer := graph.layer(graph.makers[first])):
                shape = graph.type_of(graph.makers[first].inputs[layer.weights]).shape or ()
                outputs = shape[layer.weight_axis or 0] or 1
                added[name + edit.suffix] = self.multiply_adds[first] * edit.rotation // outputs
        return replace(self, multiply_adds={**self.multiply_adds, **added})

    def weight_share(self, operators: Collection[str]) -> float | None:
        """A constant counts if it is stored for none but these operators."""
        total = sum(size for size, _ in self.weights.values())
        chosen = sum(size for size, readers in self.weights.values() if readers <= set(operators))
        return chosen / total if total else None


def holds_matrix(graph: Graph, operator: Operator) -> bool:
    """Whether it has weights beyond a vector, such as a norm's or a bias."""
    given = (x for i, x in enumerate(operator.inputs) if i not in operator.controls)
    shapes = (graph.type_of(x).shape or () for x in graph.floats(given) if x in graph.constants)
    return operator.kind is not Kind.CALL and any(sum(n != 1 for n in x) > 1 for x in shapes)


def open_shapes(graph: Graph) -> set[str]:
    """The tensors whose size counts, and that only a run can tell. A free batch size is 1."""
    products = (op for op in graph.operators if op.kind in (Kind.CONVOLUTION, Kind.PRODUCT))
    names = [name for op in products for name in (op.inputs[0], op.name)]
    for operator in graph.operators:
        if operator.kind is Kind.ATTENTION or holds_matrix(graph, operator):
            names += [x for x in graph.floats(operator.inputs) if x not in graph.fixed]
    shapes = {name: graph.type_of(name).shape for name in names}
    return {name for name, shape in shapes.items() if shape is None or None in shape[1:]}


def measure_costs(graph: Graph, seen: Mapping[str, Shape]) -> Costs:
    """`seen` has the shapes that one sample gave the `open_shapes`."""
    weights = {
        name: (size, readers)
        for name in graph.floats(graph.constants)
        if (size := math.prod(filter(None, graph.type_of(name).shape or ()))) > 1
        and (readers := _users(graph, name))
    }
    counts = {op.name: _multiply_adds(graph, op, seen) for op in graph.operators}
    return Costs({name: count for name, count in counts.items() if count}, weights)


def _users(graph: Graph, name: str) -> frozenset[str]:
    """A call counts only if the constant is handed to it, and nothing else reads it."""
    own = [x for x in graph.readers[name] if x.kind is not Kind.CALL] or graph.readers[name]
    return frozenset(operator.name for operator in own)


def _multiply_adds(graph: Graph, operator: Operator, seen: Mapping[str, Shape]) -> int:
    def shape(name: str) -> list[int]:
        return [length or 1 for length in seen.get(name) or graph.type_of(name).shape or (1,)]

    layer = graph.layer(operator)
    if operator.kind in (Kind.CONVOLUTION, Kind.PRODUCT):
        layer = layer or operator.layouts[0]
        data, output = shape(operator.inputs[layer.data]), shape(operator.name)
        weights = shape(operator.inputs[layer.weights])
        if operator.kind is Kind.PRODUCT and not graph.layer(operator):
            return math.prod(output) * data[max(layer.input_axis, -len(data))]
        if operator.kind is Kind.PRODUCT:
            channels = weights[layer.weight_axis or 0] if len(weights) > 1 else 1
            return math.prod(output) * math.prod(weights[-2:]) // channels
        side, axis = (data, layer.input_axis) if operator.spreads else (output, layer.output_axis)
        return math.prod(side) // side[min(axis, len(side) - 1)] * math.prod(weights)
    if operator.kind is Kind.ATTENTION:
        queries, keys = (shape(name) for name in operator.inputs[:2])
        return 2 * math.prod(queries) * keys[-2:][0]
    if operator.kind in (Kind.RECURRENT, Kind.OTHER) and operator.name not in graph.fixed:
        given = (shape(x) for x in graph.floats(operator.inputs) if x not in graph.fixed)
        widest = max(given, key=math.prod, default=[1])
        matrices = (shape(x) for x in graph.floats(operator.inputs) if x in graph.fixed)
        recurs = operator.kind is Kind.RECURRENT
        return sum(_uses(x, widest, recurs) * math.prod(x) for x in matrices)
    return 0


def _uses(weights: list[int], data: list[int], recurs: bool) -> int:
    """How often an operator that is not known applies a constant, if that is a matrix at all."""
    rows = math.prod(data[:-1])
    if sum(length > 1 for length in weights) < 2:
        return 0
    if recurs:
        return rows
    if weights[-2:] == data[-2:] and math.prod(weights) <= math.prod(data):  # Value by value.
        return 0
    if len(data) > 1 and data[-1] in weights:
        return rows
    if len(weights) == len(data) > 2 and not data[1] % weights[1]:  # As a convolution does.
        return math.prod(data) // data[1]
    return int(math.prod(weights) > math.prod(data))
