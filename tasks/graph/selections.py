"""Outputs whose rows are picked by value, as by a top-k, an NMS, an argmax or a sort.

The least noise swaps two rows of nearly equal rank, and that is no error. So such an output is
judged by the tensors that go into the selection.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from calispan.tasks.graph import Graph, Kind, Operator, Shape
from calispan.tasks.graph.costs import measure_costs

_REORDERING = re.compile("topk|nonmaxsuppression|postprocess|sort|nonzero|unique|compress|^where$")
_IN_PLACE = re.compile("argmax|argmin|hardmax")


class Selection(NamedTuple):
    sources: tuple[str, ...]
    """The float tensors that go into it."""
    reorders: bool = False
    """If not, each value of the output keeps its place, as a class of each pixel does."""
    counts: tuple[int, ...] = ()
    """How many rows each top-k on the way keeps."""
    shape: Shape | None = None
    """The output's, as the model declares it."""


class _Step(NamedTuple):
    """An operator, with all that are inside it."""

    operators: Sequence[Operator]
    inputs: list[str]


def selected_outputs(graph: Graph, entry: int) -> dict[str, Selection]:
    """An output that a layer computes after the selection is left out. Only it shows that layer."""
    layers = measure_costs(graph, {}).multiply_adds
    judged: dict[str, tuple[str, ...]] = {}  # What stands for each tensor that a layer feeds.
    selected: dict[str, Selection | None] = {}
    for operators, inputs in _steps(graph, entry):
        outputs, has_layer = operators[-1].outputs, any(x.name in layers for x in operators)
        given = [selected[name] for name in inputs if name in selected]
        fed = [] if operators[-1].kind is Kind.MEASURE else inputs
        sources = tuple(x for name in fed for x in judged.get(name, ()))
        reorders, picks = (
            any(_is(kind, x) for x in operators) for kind in (_REORDERING, _IN_PLACE)
        )
        if given or ((sources or has_layer) and (reorders or picks)):
            earlier = list(filter(None, given))
            own = Selection(
                tuple(dict.fromkeys((*(x for each in earlier for x in each.sources), *sources))),
                reorders or any(each.reorders for each in earlier),
                (*{*_counts(graph, operators), *(x for each in earlier for x in each.counts)},),
            )
            selected |= dict.fromkeys(outputs, None if has_layer or None in given else own)
        elif sources or has_layer:
            others = tuple(dict.fromkeys(sources))
            judged |= {x: (x,) if graph.type_of(x).is_float else others for x in outputs if x}
    found = ((name, selected.get(name)) for name in graph.scopes[entry].outputs)
    return {name: x._replace(shape=graph.type_of(name).shape) for name, x in found if x}


def _steps(graph: Graph, entry: int) -> Iterator[_Step]:
    inside = []
    for operator in graph.operators:
        inside.append(operator)
        if graph.scopes[operator.subgraph].is_entry:
            if operator.subgraph == entry:
                yield _Step(inside, [name for each in inside for name in each.inputs if name])
            inside = []


def _is(kind: re.Pattern[str], operator: Operator) -> bool:
    name = operator.op_type.lower().replace("_", "")
    return operator.kind is not Kind.SELECT and bool(kind.search(name))


def _counts(graph: Graph, operators: Sequence[Operator]) -> Iterator[int]:
    given = (x.inputs[-1] for x in operators if x.op_type.lower().startswith("topk"))
    return (int(graph.constants[name].item()) for name in given if name in graph.constants)
