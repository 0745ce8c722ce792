"""Attention masks, whose huge negative values no 8-bit scale can share with a signal."""

from dataclasses import replace

import numpy as np

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.graph import MOVING, Graph, Kind

# Exporters fill a mask with anything from -10,000 to minus infinity.
_MASK_VALUE = -1e4
_MASKING = MOVING | {Kind.ADD, Kind.MULTIPLY, Kind.SELECT, Kind.FILL}
# A softmax gives a score this far below the others less than half of an 8-bit step.
_FAR_BELOW = 8.0


def mask_values(graph: Graph) -> set[str]:
    """Masks are found by their constant, since data without padding never shows them."""
    single = (x for x in graph.floats(graph.constants) if set(graph.type_of(x).shape or ()) <= {1})
    return {name for name in single if graph.constants[name].item() <= _MASK_VALUE}


def masked_tensors(graph: Graph) -> set[str]:
    """Those that such a constant can reach. It may also be just a bound, as of a Clip."""
    constants = mask_values(graph)
    masks = set(constants)
    for operator in graph.operators:
        if operator.kind in _MASKING and masks.intersection(operator.inputs):
            masks.update(operator.outputs)
    return masks - constants


def with_stand_ins(ranges: Ranges, graph: Graph) -> tuple[Ranges, list[str]]:
    """For a quantizer that cannot be told to leave masks alone. Also says which ranges changed.

    Masked scores get a range that ends a little below the real ones. A mask then saturates there,
    which is low enough for the softmax that follows.
    """
    columns = {graph.name_of(tensor): column for column, tensor in enumerate(ranges.tensors)}
    minima, maxima, usable = ranges.minima.copy(), ranges.maxima.copy(), ranges.usable
    masks = _before_softmax(graph, masked_tensors(graph) | mask_values(graph))
    found: dict[str, tuple[float, float]] = {}
    for operator in graph.operators:
        plain = (columns[x] for x in operator.inputs if x in columns and x not in masks)
        scores = [(minima[c] - _FAR_BELOW, maxima[c]) for c in plain if usable[c]]
        scores = scores if operator.kind in (Kind.ADD, Kind.SELECT) else []
        scores += [found[name] for name in operator.inputs if name in found]
        if scores and operator.name in masks:
            found[operator.name] = min(low for low, _ in scores), max(high for _, high in scores)
    changed = sorted(x for x in masks if x in columns and columns[x] not in ranges.corrected)
    for name in changed:
        minima[columns[name]], maxima[columns[name]] = found.get(name, (np.float32(_MASK_VALUE), 0))
    return replace(ranges, minima=minima, maxima=maxima), changed


def _before_softmax(graph: Graph, masks: set[str]) -> set[str]:
    found: set[str] = set()
    for operator in reversed(graph.operators):
        if operator.kind is Kind.SOFTMAX or found.intersection(operator.outputs):
            found |= masks.intersection(operator.inputs)
    return found
