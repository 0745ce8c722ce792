"""The sets of ranges that `quantize` tries, and the operators that it leaves in float."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from calispan.tasks.core.graph import MOVING, Graph, Kind
from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.core.runs import Runs
from calispan.tasks.methods import (
    METHODS,
    ClippingOptions,
    Method,
    MethodOptions,
    MinMax,
    choose_method,
    owners_of,
)
from calispan.tasks.methods.estimate import estimate

Corrections = Mapping[str, tuple[float, float]]

# Exporters fill an attention mask with anything from -10,000 to minus infinity.
_MASK_VALUE = -1e4
_MASKING = MOVING | {Kind.ADD, Kind.MULTIPLY, Kind.SELECT, Kind.FILL}
_SQUASHING = MOVING | {Kind.SIGMOID, Kind.SOFTMAX}


def left_in_float(graph: Graph, unfit: Collection[str]) -> set[str]:
    """The outputs of every operator that touches an attention mask or an `unfit` tensor.

    Masks are found by their constant, since data without padding never shows them.
    """
    constants = {name for name in graph.constants if _is_mask_value(graph, name)}
    masks = set(constants)
    for operator in graph.operators:
        if operator.kind in _MASKING and masks.intersection(operator.inputs):
            masks.update(operator.outputs)
    # Such a constant may also be just a bound, as of a Clip.
    kept = (masks | set(unfit)) - constants
    touching = (op for op in graph.operators if kept.intersection(op.inputs + op.outputs))
    return {name for operator in touching for name in operator.outputs if name}


def _is_mask_value(graph: Graph, name: str) -> bool:
    stored = graph.type_of(name)
    single = stored.is_float and all(length == 1 for length in stored.shape or ())
    return single and bool(graph.constants[name].item() <= _MASK_VALUE)


def unfit_tensors(runs: Runs, corrections: Corrections) -> set[str]:
    """Those that held a mask or an infinity, or nothing, and were not corrected."""
    whole = correct(estimate(runs, MinMax()), corrections)
    unfit = ~whole.usable | (np.array(whole.flags) == "absurdly wide")
    unfit |= (runs.arrays["masked"] > 0).any(axis=0)
    return {whole.tensors[column].name for column in set(np.flatnonzero(unfit)) - whole.corrected}


def method_for(name: str, dtype: str, options: ClippingOptions) -> Method:
    """That method, aimed at activations of `dtype`."""
    aimed: MethodOptions = {**options, "dtype": dtype if name in owners_of("dtype") else None}
    return choose_method(name, aimed)


def make_candidates(
    runs: Runs, graph: Graph, method: Method | None, dtype: str, corrections: Corrections
) -> list[Ranges]:
    """Without a method, every one is tried."""

    def by(method: Method) -> Ranges:
        return correct(estimate(runs, method), corrections)

    if method:
        return [by(method)]
    whole, *clipped = (by(method_for(name, dtype, {})) for name in METHODS)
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
