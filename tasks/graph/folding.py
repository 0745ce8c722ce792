"""Fold batch norms and constant scales and offsets into the weights of the layers beside them."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Graph, Kind, Layer, Operator
from calispan.tasks.graph.edits import Edits, LayerEdit
from calispan.tasks.schemes.format import along

# A larger offset may be a mask, or far from the signal. In a bias, it would stretch the range.
_LARGEST_OFFSET = 32


class _Affine(NamedTuple):
    """An operator that gives `source * scale + shift`."""

    source: str
    scale: NDArray[Any]
    shift: NDArray[Any]


def folded_scales(graph: Graph, kept: Collection[str]) -> Edits:
    """The `kept` tensors stay. Any tensor that keeps its name also keeps its values."""
    edits: dict[str, LayerEdit] = {}
    taken: set[str] = set()
    for operator in graph.operators:
        layer = graph.layer(operator)
        if layer and (edit := _folded(graph, operator, layer, kept, taken)):
            edits[operator.name] = edit
            taken.update(edit.absorbed)
    return Edits(layers=edits)


def _folded(
    graph: Graph, operator: Operator, layer: Layer, kept: Collection[str], taken: Collection[str]
) -> LayerEdit | None:
    if (bias := _plain_bias(graph, operator, layer)) is None:
        return None
    weights, shape = operator.inputs[layer.weights], graph.type_of(operator.name).shape
    is_product, depth = operator.kind is Kind.PRODUCT, len(graph.type_of(weights).shape or ())
    rank = len(shape or (1,)) if is_product else depth
    axis, scale, last = layer.output_axis % rank - rank, np.ones(len(bias)), operator
    absorbed = []
    while not last.activates and (after := _only_reader(graph, last.name, kept)):
        step = _affine(graph, after, rank)
        if not step or step.source != last.name or (after.activates and operator.spreads):
            break
        if not all(_is_by_channel(x.shape, rank, axis, len(bias)) for x in step[1:]):
            break
        scale, bias = scale * step.scale.ravel(), bias * step.scale.ravel() + step.shift.ravel()
        absorbed.append((last := after).name)
    # Only one number is taken from before it. Scales by channel even out what the layer rounds.
    before, source = graph.makers.get(operator.inputs[layer.data]), ""
    if before and before.name not in taken and _only_reader(graph, before.name, kept):
        step = None if before.activates else _affine(graph, before, rank)
        step = None if step and _ends_gelu(graph, step) else step
        if step and step.scale.shape in ((), (1,)) and not step.shift.any():
            given = [graph.type_of(name).shape for name in (step.source, before.name)]
            if not step.scale.ndim or given[0] == given[1]:
                scale, source = scale * step.scale.item(), step.source
    scales = bool((scale != 1).any())
    # Shared weights would be stored twice. A product with no bias would only get its sum back.
    if scales and len(graph.readers[weights]) > 1:
        return None
    if not scales and (layer.bias is None or not absorbed):
        return None
    factors = along(scale, layer.weight_axis, depth)
    return LayerEdit(
        partial(_scaled, factors) if scales else None,
        bias.astype(np.float32) if bias.any() or graph.bias(operator) else None,
        absorbed=tuple(absorbed),
        source=source,
    )


def _ends_gelu(graph: Graph, step: _Affine) -> bool:
    """Runtimes fuse a GELU only if they find all of its operators."""
    maker = graph.makers.get(step.source)
    return bool(maker and maker.kind is Kind.MULTIPLY and (step.scale == 0.5).all())


def _scaled(factors: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(weights * factors, weights.dtype)


def _plain_bias(graph: Graph, operator: Operator, layer: Layer) -> NDArray[np.float64] | None:
    """One entry for each channel, if the layer's float32 weights and bias can be changed."""
    name = operator.inputs[layer.weights]
    dtype, shape = graph.type_of(name)
    if operator.kind not in (Kind.CONVOLUTION, Kind.PRODUCT) or layer.weight_axis is None:
        return None
    if name not in graph.constants or dtype != "float32" or not shape:
        return None
    if operator.kind is Kind.PRODUCT and (len(shape) != 2 or layer.weight_input_axis is None):
        return None
    channels, made = shape[layer.weight_axis] or 0, graph.type_of(operator.name).shape
    if operator.spreads and (not made or made[layer.output_axis] != channels):  # It has groups.
        return None
    given = "" if layer.bias is None else "".join(operator.inputs[layer.bias :][:1])
    bias = graph.constants.get(given) if given else np.zeros(channels)
    fits = bias is not None and bias.shape in ((channels,), (1, channels))
    return np.ravel(bias).astype(float) if fits and bias is not None else None


def _only_reader(graph: Graph, name: str, kept: Collection[str]) -> Operator | None:
    """Unless something else needs the tensor too."""
    readers = graph.readers[name]
    if len(readers) != 1 or name in kept or name in graph.outputs:
        return None
    return readers[0] if readers[0].subgraph == graph.makers[name].subgraph else None


def _affine(graph: Graph, operator: Operator, rank: int) -> _Affine | None:
    varying = [name for name in operator.inputs if name not in graph.constants]
    kind, first = operator.op_type.lower(), varying[:1] == list(operator.inputs[:1])
    if len(varying) != 1 or any(operator.outputs[1:]):
        return None
    if kind not in ("add", "sub", "mul", "div", "batchnormalization"):
        return None
    given = [graph.constants[x].astype(float) for x in operator.inputs if x not in varying]
    value, one, zero = given[0], np.ones(()), np.zeros(())
    with np.errstate(all="ignore"):
        if kind == "batchnormalization" and first and rank > 1:
            _, offset, mean, variance = (along(x, 1, rank) for x in given)
            scale = along(value, 1, rank) / np.sqrt(variance + operator.epsilon)
            found = scale, offset - mean * scale
        elif kind == "mul" or (kind == "div" and first):
            found = value if kind == "mul" else 1 / value, zero
        elif kind in ("add", "sub") and (np.abs(value) <= _LARGEST_OFFSET).all():
            found = (one, value) if kind == "add" else (one, -value) if first else (-one, value)
        else:
            return None
    return _Affine(varying[0], *found) if all(np.isfinite(x).all() for x in found) else None


def _is_by_channel(shape: tuple[int, ...], rank: int, axis: int, channels: int) -> bool:
    """`axis` counts from the end."""
    places = enumerate(shape, -len(shape))
    return len(shape) <= rank and all(n == 1 or (i, n) == (axis, channels) for i, n in places)
