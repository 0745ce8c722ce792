"""The recipe that a search starts from: all that follows from the graph and the recording."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calispan.tasks.core.ranges import ABSURD_WIDTH, Ranges, correct
from calispan.tasks.core.runs import Runs
from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.graph.costs import measure_costs
from calispan.tasks.graph.steering import steering_tensors, unmoved_tensors
from calispan.tasks.graph.whole_numbers import exact_tensors, may_be_whole
from calispan.tasks.methods import MinMax
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.methods.masks import Masks, find_masks, huge_constants
from calispan.tasks.models.subgraphs import unentered_subgraphs
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.search.orders import Orders
from calispan.tasks.steps.selection import rectified
from calispan.tasks.targets.placement import is_layer
from calispan.tasks.targets.recipe import SELECTION, Bounds, Decision, Reason, Recipe
from calispan.tasks.targets.target import Target


def drafted(
    graph: Graph,
    runs: Runs,
    target: Target,
    orders: Orders,
    quantizes: Callable[[Operator, Target], bool],
) -> Recipe:
    """The recipe that quantizes every operator it can, with unclipped ranges and no step."""
    whole = estimate(runs, MinMax())
    whole = correct(whole, {x: bounds for x, bounds in orders.corrections.items() if x in whole})
    ranges = _range_table(whole, graph)
    masks = find_masks(graph, ranges)
    ranges |= (stand_ins := _stand_ins(masks, target, orders.corrections))
    # With integers only, masks and wide ranges are quantized too, and measurement judges that.
    unfit = _unfit_tensors(runs, whole).difference(stand_ins if target.allows_float else ranges)
    missed = unentered_subgraphs(runs.tensors, runs.observed)
    exact = exact_tensors(graph, _whole_tensors(runs, graph))
    rules = _Rules(graph, target, unfit, missed, exact, masks.tensors - masks.harmless)

    def decided(reason: Reason | None) -> Decision:
        return Decision(FLOAT if reason else target.scheme, reason)

    operators = {
        op.name: decided(rules.for_operator(op, quantizes(op, target)))
        for op in graph.operators
        if op.name and graph.floats(op.inputs + op.outputs)
    }
    operators |= _left_out(graph, target, operators)
    entries = (x for number, x in graph.scopes.items() if x.is_entry and number not in missed)
    ends = (name for x in entries for name in x.inputs + x.outputs if name not in graph.constants)
    io = {x: decided(rules.for_io(x)) for x in ends if graph.type_of(x).dtype == FLOAT.name}
    recipe = Recipe(whole.method, target, ranges, operators, io if target.integer_io else {})
    return orders.applied(recipe, graph)


def _left_out(graph: Graph, target: Target, decided: Mapping[str, Decision]) -> dict[str, Decision]:
    """The operators that are better off with floats. Layers among them keep integer weights."""
    if (placed := target.placed(graph)) is None:
        return {}
    counts, found = measure_costs(graph, {}).multiply_adds, {}
    for name in (name for name, each in decided.items() if not each.reason and name not in placed):
        found[name], operator = Decision(FLOAT, Reason.NOT_SELECTED), graph.makers[name]
        if target.prices and is_layer(graph, operator):
            (dynamic, stored), count = target.hybrids, counts.get(name, 0)
            pays = target.prices.dynamic(graph, operator, count) < count
            found[name] = Decision(dynamic if pays else stored, Reason.SLOW)
    return found


def with_ranges(recipe: Recipe, ranges: Ranges, graph: Graph, pinned: Collection[str]) -> Recipe:
    """Where a method gives no usable range, as when percentiles cross, the full one stays."""
    usable = _range_table(ranges, graph)
    table = {**recipe.ranges, **usable}
    if SELECTION in recipe.steps and (activations := recipe.target.scheme.activations):
        table |= widened(usable, activations.headroom, pinned)
        table = rectified(table, graph) | {name: table[name] for name in pinned if name in table}
    table |= _stand_ins(find_masks(graph, recipe.ranges), recipe.target, pinned)
    return replace(recipe, method=ranges.method, ranges=table)


def _stand_ins(masks: Masks, target: Target, pinned: Collection[str]) -> dict[str, Bounds]:
    """A softmax's mask stays in float where it can."""
    names = masks.harmless if target.allows_float else masks.tensors
    return {x: ends for x, ends in masks.stand_ins.items() if x in names and x not in pinned}


def widened(
    ranges: Mapping[str, Bounds], factor: float, pinned: Collection[str]
) -> dict[str, Bounds]:
    """A range from 0 to 1 is that of probabilities, and stays."""
    return {
        name: (low, high)
        if name in pinned or (low, high) == (0, 1)
        else (low * factor, high * factor)
        for name, (low, high) in ranges.items()
    }


@dataclass(frozen=True)
class _Rules:
    """Each gives the reason for something to stay in float, if there is one."""

    graph: Graph
    target: Target
    unfit: set[str]
    unentered: Collection[int]
    exact: set[str]
    masks: set[str]

    @cached_property
    def _kinds(self) -> tuple[set[str], ...]:
        graph, unfit = self.graph, self.unfit - huge_constants(self.graph)
        masks = self.masks - graph.constants.keys()
        return steering_tensors(graph), unmoved_tensors(graph), masks, unfit

    def for_operator(self, operator: Operator, has_integer_form: bool) -> Reason | None:
        steering, unmoved, masks, unfit = self._kinds
        touched, floats = (
            self.graph.floats(operator.inputs + operator.outputs),
            self.target.allows_float,
        )
        reasons = {
            Reason.UNENTERED: operator.subgraph in self.unentered,
            Reason.CALL: operator.kind is Kind.CALL,
            Reason.STEERING: steering.intersection(operator.outputs),
            Reason.WHOLE: self.exact.intersection(operator.outputs),
            Reason.FLOAT64: any(self.graph.type_of(name).dtype == "float64" for name in touched),
            Reason.NO_SIGNAL: operator.name in unmoved and (floats or not operator.computes),
            Reason.NO_INTEGER_FORM: not has_integer_form,
            Reason.LACKING: self.target.lacks(operator.op_type, self.target.scheme),
            Reason.MASK: floats and masks.intersection(touched),
            Reason.UNFIT: not self.target.scheme.is_hybrid and unfit.intersection(touched),
        }
        return next(filter(reasons.get, reasons), None)

    def for_io(self, name: str) -> Reason | None:
        steering, _, masks, _ = self._kinds
        found = {
            Reason.STEERING: steering,
            Reason.WHOLE: self.exact,
            Reason.UNFIT: self.unfit | masks,
        }
        return next((reason for reason, tensors in found.items() if name in tensors), None)


def _range_table(ranges: Ranges, graph: Graph) -> dict[str, Bounds]:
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


def _unfit_tensors(runs: Runs, whole: Ranges) -> set[str]:
    """Those that held a mask or an infinity, or nothing, and were not corrected."""
    unfit = ~whole.usable | (whole.maxima >= whole.minima.astype(float) + ABSURD_WIDTH)
    unfit |= (runs.arrays["masked"] > 0).any(axis=0)
    return {whole.tensors[column].name for column in set(np.flatnonzero(unfit)) - whole.corrected}


def _whole_tensors(runs: Runs, graph: Graph) -> set[str]:
    """Those that have a reason to hold whole numbers, and whose extremes always were such."""
    candidates, found = may_be_whole(graph), set()
    for column, tensor in enumerate(runs.tensors):
        if tensor.name in candidates:
            ends = np.array([runs.minima[:, column], runs.maxima[:, column]])
            ends = ends[np.isfinite(ends)]
            if len(ends) and (ends == np.rint(ends)).all():
                found.add(tensor.name)
    return found
