"""Which operators are worth quantizing, and which ranges they need. It follows the graph alone."""

from collections.abc import Mapping

from calispan.tasks.core.recipe import Bounds
from calispan.tasks.graph import MOVING, Graph, Kind, Operator

LEFT_OUT = "it has no weights, and lies between no two convolutions"
_LAYERS = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.LOOKUP)
_BETWEEN = MOVING | {
    *(Kind.ADD, Kind.MULTIPLY, Kind.RECTIFIER, Kind.SLOPED, Kind.SIGMOID, Kind.POOL, Kind.PAD)
}


def worth_quantizing(graph: Graph) -> set[str]:
    """Every layer with weights, and the operators that carry a convolution's result to a layer.

    A convolution's integer kernel gives integers, so going through floats there would only cost
    time. Elsewhere, residual sums, norms and softmaxes lose much in int8 and gain little.
    """
    layers = {op.name for op in graph.operators if op.kind in _LAYERS and graph.layer(op)}
    layers.update(op.name for op in graph.operators if op.kind is Kind.RECURRENT)
    integer: set[str] = set()  # The tensors that a convolution's integers can reach.
    carriers = []
    for operator in graph.operators:
        if operator.name in layers:
            integer.update(operator.outputs if operator.kind is Kind.CONVOLUTION else ())
        elif _carries(graph, operator, integer):
            integer.update(operator.outputs)
            carriers.append(operator)
    chosen = set(layers)
    for operator in reversed(carriers):
        readers = (reader for name in operator.outputs for reader in graph.readers[name])
        if operator.kind is Kind.RECTIFIER or any(reader.name in chosen for reader in readers):
            chosen.add(operator.name)
    return chosen


def _carries(graph: Graph, operator: Operator, integer: set[str]) -> bool:
    data = [name for name in graph.floats(operator.inputs) if name not in graph.fixed]
    return operator.kind in _BETWEEN and bool(data) and integer.issuperset(data)


def rectified(ranges: Mapping[str, Bounds], graph: Graph) -> dict[str, Bounds]:
    """What only a ReLU reads needs no more than that ReLU's range, since the rest is cut off."""
    narrowed = dict(ranges)
    for operator in graph.operators:
        source = operator.inputs[0] if operator.op_type.upper() in ("RELU", "RELU6") else ""
        alone = source in graph.makers and len(graph.readers[source]) == 1
        if alone and source not in graph.outputs and {source, operator.name} <= ranges.keys():
            narrowed[source] = ranges[operator.name]
    return narrowed
