"""Ranges for tensors that were not recorded, because preparing the model added them."""

from dataclasses import replace

import numpy as np

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.tensors import Tensor

_REARRANGING = (Kind.RESHAPE, Kind.TRANSPOSE)


def with_added_tensors(ranges: Ranges, graph: Graph, tensors: tuple[Tensor, ...]) -> Ranges:
    """A tensor that only rearranges a recorded one, or the other way round, has the same range."""
    columns = {tensor.name: column for column, tensor in enumerate(ranges.tensors)}
    known, links = dict(columns), [op for op in graph.operators if op.kind in _REARRANGING]
    for operator in links:
        if operator.inputs[0] in known:
            known.setdefault(operator.name, known[operator.inputs[0]])
    for operator in reversed(links):
        if operator.name in known:
            known.setdefault(operator.inputs[0], known[operator.name])
    added = [t for t in tensors if t.name in known and t.name not in columns]
    sources = [*range(len(ranges)), *(known[tensor.name] for tensor in added)]
    return replace(
        ranges,
        tensors=(*ranges.tensors, *added),
        minima=ranges.minima[sources],
        maxima=ranges.maxima[sources],
    )


def with_symmetric_weights(ranges: Ranges, graph: Graph) -> Ranges:
    """A quantizer takes weights that are computed for activations. Kernels need their zero at 0."""
    layers = ((op, graph.layer(op)) for op in graph.operators)
    weights = {op.inputs[layer.weights] for op, layer in layers if layer}
    chosen = np.array([tensor.name in weights for tensor in ranges.tensors])
    reach = np.maximum(-ranges.minima, ranges.maxima)
    # With 256 levels, zero lies in the middle if the lower end is one step farther out.
    minima = np.where(chosen, -reach * np.float32(128 / 127), ranges.minima)
    return replace(ranges, minima=minima, maxima=np.where(chosen, reach, ranges.maxima))
