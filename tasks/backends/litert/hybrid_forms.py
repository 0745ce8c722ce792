"""Layers that have integer weights, but take and give floats."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.schemes import DYNAMIC, WEIGHTS_ONLY
from calispan.tasks.schemes.format import QuantizedWeight
from calispan.tasks.schemes.scheme import Scheme


def make_hybrid(
    editor: GraphEditor,
    stored: Any,
    graph: Graph,
    operator: Operator,
    scheme: Scheme,
    given: QuantizedWeight | None,
) -> str:
    """Gives the name of the scheme that it got, or "" if it has no such weights."""
    layer = graph.layer(operator)
    weights = graph.constants.get(operator.inputs[layer.weights]) if layer else None
    if not layer or not scheme.weights or weights is None or weights.dtype != np.float32:
        return ""
    axis = layer.weight_axis or 0 if weights.ndim > 1 else None
    found = given or scheme.weights.round_weights(weights, axis)
    index = editor.constant(np.asarray(found.integers), np.int8)
    editor.set_scales(index, found.scales, 0, (found.axis or 0) % weights.ndim)
    if scheme.activations and _has_dynamic_kernel(graph, operator, weights.shape):
        stored.inputs[layer.weights] = index
        if operator.op_type == "FULLY_CONNECTED":
            editor.set_options(stored, stored.builtinOptions or schema.FullyConnectedOptionsT())
            stored.builtinOptions.asymmetricQuantizeInputs = True
        return DYNAMIC
    stored.inputs[layer.weights] = editor.apply(Op.DEQUANTIZE, [index], weights.shape)
    editor.graph.operators.insert(0, editor.graph.operators.pop())
    return WEIGHTS_ONLY


def _has_dynamic_kernel(graph: Graph, operator: Operator, shape: tuple[int, ...]) -> bool:
    """XNNPACK has none for a convolution with groups."""
    channels = (graph.type_of(operator.inputs[0]).shape or ())[-1:]
    return operator.op_type == "FULLY_CONNECTED" or (
        operator.op_type == "CONV_2D" and channels == shape[-1:]
    )
