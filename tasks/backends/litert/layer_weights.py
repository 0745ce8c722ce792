"""Put a layer's integer weights and bias in place of those that ai-edge-quantizer made."""

from typing import Any

import numpy as np

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import grid_of
from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.schemes.format import QuantizedWeight, least_scales_for
from calispan.tasks.schemes.scheme import INT16, Scheme

_MOST_BIAS = 2**30
_WIDE_BIAS_BITS = 40  # Beside int16 it is stored as int64, of which NPUs take this much.


def store_weights(
    editor: GraphEditor,
    stored: Any,
    graph: Graph,
    operator: Operator,
    scheme: Scheme,
    given: QuantizedWeight | None,
) -> None:
    """Its own stay if none are `given`, unless they are not ONE's, or it has cut a bias off."""
    layer, own = graph.layer(operator), scheme.weights
    source = layer and grid_of(editor.graph.tensors[stored.inputs[layer.data]])
    weights = graph.constants.get(operator.inputs[layer.weights]) if layer else None
    bias = graph.constants.get(graph.bias(operator))
    if not layer or not source or weights is None or not own:
        return
    is_ones = own.like_one or own.bits == 16
    replaces = given or (is_ones and operator.kind in (Kind.CONVOLUTION, Kind.PRODUCT))
    if not replaces and (bias is None or is_ones):
        return
    found = given or own.round_weights(weights, layer.weight_axis)
    wide = source.dtype == INT16.dtype
    bits = 32 if not wide else 64 if is_ones else _WIDE_BIAS_BITS
    least = np.zeros(()) if bias is None else least_scales_for(bias, source.scale, bits)
    if not replaces and (least <= found.scales).all():
        return
    found = found.with_least_scales(least)
    stored.inputs[layer.weights] = editor.constant(np.asarray(found.integers), own.dtype)
    editor.set_scales(stored.inputs[layer.weights], found.scales, found.zero_point, found.axis or 0)
    if layer.bias is not None and bias is not None:
        units = (found.scales.astype(float) * source.scale).astype(np.float32)
        steps = np.rint(bias / units.astype(float))
        stored.inputs[layer.bias] = (
            editor.constant(steps, np.int64)
            if wide
            else editor.constant(steps.clip(-_MOST_BIAS, _MOST_BIAS), np.int32)
        )
        editor.set_scales(stored.inputs[layer.bias], units)
