"""Floats that hold classes, counts or indices. Rounded like a signal, 84 would become 83.86."""

from collections.abc import Collection

from calispan.tasks.graph import MOVING, Graph, Kind, Operator

_ROUNDING = ("round", "floor", "ceil", "floor_div")
_PICKING = ("gather", "split", "unpack", "topk", "pad", "tile", "compress", "scatter")
_MIXING = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.NORM, Kind.SOFTMAX, Kind.SIGMOID, Kind.RECURRENT)


def may_be_whole(graph: Graph) -> set[str]:
    """The tensors for which the graph gives a reason. Only their values can confirm it.

    Any arithmetic on data that happens to be whole, as pixels are, does not count.
    """
    given, found = set(graph.floats(graph.inputs)), set[str]()
    for operator in graph.operators:
        if _makes_whole(graph, operator) or (
            operator.kind not in _MIXING and found.intersection(operator.inputs)
        ):
            found.update(graph.floats(operator.outputs))
        elif _passes_on(operator) and given.intersection(operator.inputs):
            given.update(graph.floats(operator.outputs))
    return found | given


def exact_tensors(graph: Graph, whole: Collection[str]) -> set[str]:
    """All through which those whole numbers pass on their way to an output."""
    holding = {name for name in whole if not _is_flag(graph, name)}
    for operator in graph.operators:
        if _passes_on(operator) and holding.intersection(operator.inputs):
            holding.update(graph.floats(operator.outputs))
    found = holding.intersection(graph.outputs)
    for operator in reversed(graph.operators):
        if found.intersection(operator.outputs):
            found.update(holding.intersection(operator.inputs))
    return found


def _makes_whole(graph: Graph, operator: Operator) -> bool:
    if operator.kind is Kind.CAST:
        return not graph.type_of(operator.inputs[0]).is_float
    # An operator that is not known, and has several outputs, may be a detector's last step.
    unknown = operator.kind in (Kind.OTHER, Kind.CALL) and not _passes_on(operator)
    is_table = operator.kind is Kind.LOOKUP and bool(graph.layer(operator))
    return (
        is_table or operator.op_type.lower() in _ROUNDING or (unknown and len(operator.outputs) > 1)
    )


def _passes_on(operator: Operator) -> bool:
    kind, name = operator.kind, operator.op_type.lower()
    return kind in MOVING or kind is Kind.SELECT or name.startswith(_PICKING)


def _is_flag(graph: Graph, name: str) -> bool:
    """Any grid from 0 to 1 holds both of its values."""
    maker = graph.makers.get(name)
    return bool(
        maker and maker.kind is Kind.CAST and graph.type_of(maker.inputs[0]).dtype == "bool"
    )
