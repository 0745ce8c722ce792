"""Turn a parsed .tflite or .circle model into one that LiteRT accepts."""

from typing import Any

import numpy as np

from calispan.tasks.backends.litert.describe import FLOAT_TYPES
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, opcode
from calispan.tasks.backends.litert.lowering import lower_circle_operators


def make_runnable(tree: Any) -> None:
    tree.version = 3
    # Metadata can hold memory plans and dependencies by index, which added operators would upset.
    tree.metadata = tree.metadataBuffer = tree.signatureDefs = None
    for graph in tree.subgraphs:
        graph.debugMetadataIndex = -1
        for tensor in graph.tensors:
            if tensor.type in FLOAT_TYPES:
                tensor.quantization = None  # ONE's fake-quantized weights carry scales.
    fold_float16_weights(tree)
    lower_circle_operators(tree)


def fold_float16_weights(tree: Any) -> None:
    """Replace each DEQUANTIZE of a float16 constant by the float32 constant that it yields."""
    for subgraph, graph in enumerate(tree.subgraphs):
        editor = GraphEditor(tree, subgraph)
        for operator in editor.take_operators():
            weights = None
            if opcode(tree, operator) == Op.DEQUANTIZE:
                source = graph.tensors[operator.inputs[0]]
                weights = constant_value(tree, source) if source.type == Type.FLOAT16 else None
            if weights is None:
                graph.operators.append(operator)
            else:
                editor.fill(operator.outputs[0], weights.astype(np.float32))
                graph.tensors[operator.outputs[0]].shape = list(weights.shape)
