"""The sets of ranges that `quantize` tries."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.core.runs import Runs
from calispan.tasks.graph import MOVING, Graph, Kind
from calispan.tasks.methods import (
    ClippingOptions,
    Method,
    MethodOptions,
    choose_method,
    owners_of,
)
from calispan.tasks.methods.estimate import estimate

Corrections = Mapping[str, tuple[float, float]]

_SQUASHING = MOVING | {Kind.SIGMOID, Kind.SOFTMAX}


def method_for(name: str, dtype: str, options: ClippingOptions) -> Method:
    """That method, aimed at activations of `dtype`."""
    aimed: MethodOptions = {**options, "dtype": dtype if name in owners_of("dtype") else None}
    return choose_method(name, aimed)


def make_candidates(
    runs: Runs, graph: Graph, methods: Sequence[Method], corrections: Corrections
) -> list[Ranges]:
    """Each method after the first is also tried with the first's ranges at the graph's ends."""
    whole, *clipped = (correct(estimate(runs, method), corrections) for method in methods)
    ends = _end_tensors(graph)
    distinct: dict[bytes, Ranges] = {}
    for ranges in (whole, *clipped, *(_mixed(ranges, whole, ends) for ranges in clipped)):
        distinct.setdefault(ranges.minima.tobytes() + ranges.maxima.tobytes(), ranges)
    return list(distinct.values())


def _end_tensors(graph: Graph) -> set[str]:
    """The graph's inputs and outputs, and the logits that an output merely squashes."""
    ends = set(graph.outputs)
    for operator in reversed(graph.operators):
        if operator.kind in _SQUASHING and ends.intersection(operator.outputs):
            ends.update(operator.inputs)
    return ends.union(graph.inputs)


def _mixed(clipped: Ranges, whole: Ranges, ends: Collection[str]) -> Ranges:
    keep = np.array([tensor.name in ends for tensor in whole.tensors]) & whole.usable
    return replace(
        clipped,
        method=f"{clipped.method}, ends whole",
        minima=np.where(keep, whole.minima, clipped.minima),
        maxima=np.where(keep, whole.maxima, clipped.maxima),
    )
