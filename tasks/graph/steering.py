"""Float tensors that are no signal: they hold shapes, indices or scales, and must stay exact."""

from collections.abc import Iterator

from calispan.tasks.graph import Graph, Kind, Operator


def steering_tensors(graph: Graph) -> set[str]:
    """Those that become integers or steer an operator, and all that they are computed from.

    What has been through a layer is an estimate already, so it is left to measurement.
    """
    estimates: set[str] = set()
    for operator in graph.operators:
        fed = estimates.intersection(operator.inputs) and operator.kind is not Kind.MEASURE
        if fed or graph.layer(operator):
            estimates.update(operator.outputs)
    found: set[str] = set()
    for operator in reversed(graph.operators):
        needed = found.intersection(operator.outputs)
        inputs = operator.inputs if needed else _steering_inputs(graph, operator)
        found.update(set(graph.floats(inputs)) - estimates)
    return found


def unmoved_tensors(graph: Graph) -> set[str]:
    """Those that no input's values reach: constants, and what is computed from shapes."""
    moved = set(graph.sources)
    for operator in graph.operators:
        if operator.kind is not Kind.MEASURE and moved.intersection(operator.inputs):
            moved.update(operator.outputs)
    return set(graph.makers) - moved


def _steering_inputs(graph: Graph, operator: Operator) -> Iterator[str]:
    rounds = operator.kind is Kind.CAST and "int" in graph.type_of(operator.name).dtype
    return (x for i, x in enumerate(operator.inputs) if rounds or i in operator.controls)
