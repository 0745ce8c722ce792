"""Each operator's precision, as far as it follows from the graph, the ranges and the user."""

from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import FLOAT, Bounds, Decision
from calispan.tasks.core.runs import Runs
from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.graph.steering import steering_tensors, unmoved_tensors
from calispan.tasks.graph.whole_numbers import may_be_whole
from calispan.tasks.methods.masks import mask_values, masked_tensors
from calispan.tasks.support.errors import CalispanError, listing

NO_INTEGER_FORM = "the quantizer has no integer form of it"
NO_SIGNAL = "it holds no signal"
UNENTERED = "no sample entered its subgraph"
WHOLE = "it holds classes, counts or indices, which must stay exact"
_EXACT = "it handles shapes, indices or scales, which must stay exact"
_UNFIT = "it touches a range that no scale can cover"


def range_table(ranges: Ranges, graph: Graph) -> dict[str, Bounds]:
    """The usable ranges. A softmax's is 0 to 1, since any later sample may be a sure one."""
    table = {}
    for column in np.flatnonzero(ranges.usable):
        name = ranges.tensors[column].name
        maker = graph.makers.get(name)
        fixed = maker and maker.gives_probabilities and column not in ranges.corrected
        table[name] = (
            (0.0, 1.0) if fixed else (float(ranges.minima[column]), float(ranges.maxima[column]))
        )
    return table


def unfit_tensors(runs: Runs, whole: Ranges) -> set[str]:
    """Those that held a mask or an infinity, or nothing, and were not corrected."""
    unfit = ~whole.usable | (np.array(whole.flags) == "absurdly wide")
    unfit |= (runs.arrays["masked"] > 0).any(axis=0)
    return {whole.tensors[column].name for column in set(np.flatnonzero(unfit)) - whole.corrected}


def whole_tensors(runs: Runs, graph: Graph) -> set[str]:
    """Those that have a reason to hold whole numbers, and whose extremes always were such."""
    candidates, found = may_be_whole(graph), set()
    for column, tensor in enumerate(runs.tensors):
        if tensor.name in candidates:
            ends = np.array([runs.minima[:, column], runs.maxima[:, column]])
            ends = ends[np.isfinite(ends)]
            if len(ends) and (ends == np.rint(ends)).all():
                found.add(tensor.name)
    return found


def decide_operators(
    graph: Graph,
    dtype: str,
    quantizes: Callable[[Operator], bool],
    unfit: Collection[str],
    integer_only: bool,
    unentered: Collection[int] = (),
    exact: Collection[str] = (),
) -> dict[str, Decision]:
    """With `integer_only`, masks and wide ranges are quantized too, and measurement judges that."""
    steering, unmoved = steering_tensors(graph), unmoved_tensors(graph)
    unfit, masks = set(unfit) - mask_values(graph), masked_tensors(graph)

    def decide(operator: Operator) -> Decision:
        touched = graph.floats(operator.inputs + operator.outputs)
        if operator.subgraph in unentered:
            return Decision(FLOAT, UNENTERED)
        if operator.kind is Kind.CALL:
            return Decision(FLOAT, "the tensors that enter and leave a subgraph are floats")
        if steering.intersection(operator.outputs):
            return Decision(FLOAT, _EXACT)
        if any(name in exact for name in operator.outputs):
            return Decision(FLOAT, WHOLE)
        if any(graph.type_of(name).dtype == "float64" for name in touched):
            return Decision(FLOAT, "it computes in float64")
        if operator.name in unmoved and not (integer_only and operator.computes):
            return Decision(FLOAT, NO_SIGNAL)
        if not quantizes(operator):
            return Decision(FLOAT, NO_INTEGER_FORM)
        if masks.intersection(touched) and not integer_only:
            return Decision(FLOAT, "it touches an attention mask")
        return Decision(FLOAT, _UNFIT) if unfit.intersection(touched) else Decision(dtype)

    return {
        op.name: decide(op)
        for op in graph.operators
        if op.name and graph.floats(op.inputs + op.outputs)
    }


def decide_ends(
    graph: Graph,
    dtype: str,
    unfit: Collection[str],
    unentered: Collection[int] = (),
    exact: Collection[str] = (),
) -> dict[str, Decision]:
    """The types of the inputs and outputs, unless the user names one."""
    steering, masks = steering_tensors(graph), masked_tensors(graph)

    def decide(name: str) -> Decision:
        if name in steering:
            return Decision(FLOAT, "it holds shapes, indices or scales, which must stay exact")
        if name in exact:
            return Decision(FLOAT, WHOLE)
        if name in unfit or name in masks:
            return Decision(FLOAT, "no scale can cover its range")
        return Decision(dtype)

    entries = (x for number, x in graph.scopes.items() if x.is_entry and number not in unentered)
    ends = (name for x in entries for name in x.inputs + x.outputs if name not in graph.constants)
    return {name: decide(name) for name in ends if graph.type_of(name).dtype == FLOAT}


def matching(graph: Graph, patterns: Iterable[str], keys: Mapping[str, str], flag: str) -> set[str]:
    """The operators that are of such a type or name, or that make a tensor of such a name or key.

    The name of an input or of weights stands for the operators that read them.
    """
    operators = [op for op in graph.operators if graph.floats(op.inputs + op.outputs)]
    names = {
        op.name: [*op.outputs, op.alias, *(x for x in op.inputs if x not in graph.makers)]
        for op in operators
    }
    found = set()
    for pattern in patterns:
        exact = keys.get(pattern, pattern)
        matched = {name for name, own in names.items() if exact and exact in own}
        if not matched:  # A name such as "x[0]" would mean something else as a glob.
            matched = {
                name
                for name, own in names.items()
                if any(x and fnmatchcase(x, pattern) for x in own)
            }
        if not matched:
            matched = {
                op.name
                for op in operators
                if fnmatchcase(op.op_type.casefold(), pattern.casefold())
            }
        matched |= {op.name for op in operators if op.op_type == pattern}
        if not matched:
            close = get_close_matches(pattern, list(names))
            hint = f"Did you mean {listing(close)}? " if close else ""
            raise CalispanError(
                f"{flag} '{pattern}' matches no float tensor and no operator. {hint}"
                f"The operators are {listing(sorted({op.op_type for op in operators}), 30)}."
            )
        found |= matched
    return found
