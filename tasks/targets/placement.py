"""Which operators gain from being integer ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calispan.tasks.graph import LAYERS, MOVING, Graph, Kind, Operator
from calispan.tasks.graph.costs import measure_costs

_CARRYING = MOVING | {
    *(Kind.ADD, Kind.MULTIPLY, Kind.RECTIFIER, Kind.SLOPED, Kind.SIGMOID, Kind.POOL, Kind.PAD)
}
_FLOW_UNITS = 2**28  # SciPy's capacities are int32.


class Prices(NamedTuple):
    """Times, as multiples of that of one multiply-add in float."""

    integer_multiply_add: float
    float_value: float
    """To write one value of a result, and to read it again."""
    integer_value: float
    boundary: float
    """To turn one value from a float into an integer, or back."""

    def dynamic(self, graph: Graph, operator: Operator, multiply_adds: int) -> float:
        """Its kernel reads the input once for its range, and once to round it."""
        rounding = 2 * self.boundary * _size(graph, operator.inputs[0])
        return multiply_adds * self.integer_multiply_add + rounding


def is_layer(graph: Graph, operator: Operator) -> bool:
    has_weights = operator.kind in LAYERS and bool(graph.layer(operator))
    return has_weights or operator.kind is Kind.RECURRENT


def layers_and_carriers(graph: Graph) -> set[str]:
    """Every layer with weights, and the operators that carry a convolution's result to a layer.

    A convolution's integer kernel gives integers, so going through floats there would only cost
    time. Elsewhere, residual sums, norms and softmaxes lose much in int8 and gain little.
    """
    layers = {operator.name for operator in graph.operators if is_layer(graph, operator)}
    integer: set[str] = set()  # The tensors that a convolution's integers can reach.
    carriers = []
    for operator in graph.operators:
        data = [name for name in graph.floats(operator.inputs) if name not in graph.fixed]
        if operator.name in layers:
            integer.update(operator.outputs if operator.kind is Kind.CONVOLUTION else ())
        elif operator.kind in _CARRYING and data and integer.issuperset(data):
            integer.update(operator.outputs)
            carriers.append(operator)
    chosen = set(layers)
    for operator in reversed(carriers):
        readers = (reader for name in operator.outputs for reader in graph.readers[name])
        if operator.kind is Kind.RECTIFIER or any(reader.name in chosen for reader in readers):
            chosen.add(operator.name)
    return chosen


def cheapest(graph: Graph, prices: Prices, may_be_integer: Callable[[Operator], bool]) -> set[str]:
    """The integer operators of the fastest model whose inputs and outputs are floats.

    It is a minimum cut between integers and floats. A tensor is converted once for all its readers.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    integers, floats, counts = 0, 1, measure_costs(graph, {}).multiply_adds
    places = {op.name: i for i, op in enumerate(filter(may_be_integer, graph.operators), 2)}
    edges: list[tuple[int, int, float]] = []
    for name, place in places.items():
        operator, count = graph.makers[name], counts.get(name, 0)
        size = 0 if operator.kind is Kind.RESHAPE else _size(graph, name)
        work = (
            min(count, prices.dynamic(graph, operator, count)) if graph.layer(operator) else count
        )
        edges.append((integers, place, work + size * prices.float_value))
        edges.append(
            (place, floats, count * prices.integer_multiply_add + size * prices.integer_value)
        )
    total, links = len(places) + 2, []
    for name in graph.floats(x for x in (*graph.sources, *graph.makers) if x not in graph.fixed):
        maker = graph.makers[name].name if name in graph.makers else ""
        touching = [maker, *(x.name for x in graph.readers[name]), *[""] * (name in graph.outputs)]
        # The edge between two nodes of its own is cut if they are not all on one side.
        edges.append((total, total + 1, prices.boundary * _size(graph, name)))
        for place in {places.get(each, floats) for each in touching}:
            links += [(place, total), (total + 1, place)]
        total += 2
    if not places:
        return set()
    times = np.array([time for *_, time in edges])
    capacities = np.ceil(times * _FLOW_UNITS / max(1, times.sum()))
    capacities = np.append(capacities, [2 * _FLOW_UNITS] * len(links)).astype(np.int32)
    starts, ends = np.array([*(edge[:2] for edge in edges), *links], np.int32).T
    network = coo_array((capacities, (starts, ends)), shape=(total, total)).tocsr()
    spare = network - maximum_flow(network, integers, floats).flow > 0
    reached = set(breadth_first_order(spare, integers, return_predecessors=False).tolist())
    return {name for name, place in places.items() if place in reached}


def _size(graph: Graph, name: str) -> int:
    return math.prod(filter(None, graph.type_of(name).shape or ()))
