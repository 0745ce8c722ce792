"""Matrices: the weights of products and lookups, with those that are tied taken as one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Graph, Kind, Operator

_FEWEST_COLUMNS, _FEWEST_ROWS = 16, 8
_ROWS_TO_SEE, _VALUES_AT_ONCE = 64, 2**22
# The scales of weights outside these sizes lose their precision in float16.
_LEAST_FOR_FLOAT16, _MOST_FOR_FLOAT16 = 2**-9, 2**10


@dataclass(eq=False)
class Matrix:
    """Its rows are a product's outputs, or the entries of a table."""

    name: str
    shape: tuple[int, int]
    suits_float16: bool
    stored: dict[str, bool] = field(default_factory=dict)
    """The constants that hold it, each with whether it is transposed there."""
    readers: list[Operator] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_table(self) -> bool:
        return any(reader.kind is Kind.LOOKUP for reader in self.readers)

    def values(self, constants: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        return constants[self.name].T if self.stored[self.name] else constants[self.name]


def find_matrices(graph: Graph) -> list[Matrix]:
    """An exporter may store a tied table twice, so equal values count as a tie too.

    A constant that is applied along both of its axes stays in float, or it would be stored twice.
    """
    uses = list(_uses(graph))
    ways = {(name, is_turned) for _, name, is_turned in uses}
    known: dict[str, Matrix] = {}
    alike: dict[bytes, list[Matrix]] = defaultdict(list)
    for operator, name, is_turned in uses:
        if (name, not is_turned) in ways:
            continue
        if name not in known:
            values = graph.constants[name].T if is_turned else graph.constants[name]
            if values.shape[0] < _FEWEST_ROWS or values.shape[1] < _FEWEST_COLUMNS:
                continue
            some = np.ascontiguousarray(values[:: -(-len(values) // _ROWS_TO_SEE), :256])
            others = alike[some[:, :4].tobytes()]
            twin = next((x for x in others if _equal(x.values(graph.constants), values)), None)
            suits = _LEAST_FOR_FLOAT16 <= np.abs(some).max() <= _MOST_FOR_FLOAT16
            known[name] = twin or Matrix(name, (len(values), values.shape[1]), bool(suits))
            known[name].stored[name] = is_turned
            others += [] if twin else [known[name]]
        known[name].readers.append(operator)
    return list(dict.fromkeys(known.values()))


def _uses(graph: Graph) -> Iterator[tuple[Operator, str, bool]]:
    """Each operator that applies a constant matrix, with that, and whether it is transposed."""
    for operator in graph.operators:
        if not (layer := graph.layer(operator)):
            continue
        is_product = operator.kind is Kind.PRODUCT and layer.weight_input_axis is not None
        if not is_product and not (operator.kind is Kind.LOOKUP and operator.axis == 0):
            continue
        name, is_turned = operator.inputs[layer.weights], layer.weight_input_axis == -2
        while name not in graph.constants and graph.makers[name].kind in (
            Kind.CAST,
            Kind.TRANSPOSE,
        ):
            maker = graph.makers[name]
            name = maker.inputs[0]
            is_turned ^= maker.kind is Kind.TRANSPOSE and maker.permutation != (0, 1)
        dtype, shape = graph.type_of(name)
        if name in graph.constants and dtype in ("float32", "float16") and len(shape or ()) == 2:
            yield operator, name, is_turned


def _equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    step = max(1, _VALUES_AT_ONCE // first.shape[1])
    pieces = (slice(start, start + step) for start in range(0, len(first), step))
    return first.shape == second.shape and all(np.array_equal(first[x], second[x]) for x in pieces)
