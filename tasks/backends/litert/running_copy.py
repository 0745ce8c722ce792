"""Turn a parsed .tflite or .circle model into one that LiteRT runs as its format means it."""

from typing import Any

import numpy as np

from calispan.tasks.backends.litert.describe import FLOAT_TYPES
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, has_scale, is_constant, opcode
from calispan.tasks.backends.litert.lowering import lower_circle_operators
from calispan.tasks.backends.litert.obstacles import Activation, fused_activation
from calispan.tasks.backends.litert.weights import as_floats, unpack_weights

_ACTIVATIONS = {
    Activation.RELU: Op.RELU,
    Activation.RELU_N1_TO_1: Op.RELU_N1_TO_1,
    Activation.RELU6: Op.RELU6,
    Activation.TANH: Op.TANH,
}
_FUSING_NOTHING = (Op.CONCATENATION, Op.L2_NORMALIZATION)
_CHANNEL_AXES = {Op.CONV_2D: 0, Op.DEPTHWISE_CONV_2D: 3}
_WEIGHTED = (*_CHANNEL_AXES, Op.FULLY_CONNECTED, Op.TRANSPOSE_CONV)


def make_runnable(tree: Any, keep_integers: bool = False) -> None:
    # Metadata can hold memory plans and dependencies by index, which added operators would upset.
    tree.metadata = tree.metadataBuffer = tree.signatureDefs = None
    make_plain(tree, keep_integers)
    for editor in GraphEditor.of_all(tree):
        for operator in editor.take_operators():
            _append_runnable(editor, operator)
    lower_circle_operators(tree)
    for code in tree.operatorCodes:  # ONE numbers versions in its own way.
        code.version = max(code.version, 2 if code.builtinCode == Op.BROADCAST_TO else 1)


def make_plain(tree: Any, keep_integers: bool = False) -> None:
    """With plain weights, and with nothing left implicit that LiteRT needs spelt out."""
    for graph in tree.subgraphs:
        graph.debugMetadataIndex = -1
        for tensor in graph.tensors:
            if tensor.type in FLOAT_TYPES:
                tensor.quantization = None  # ONE's fake-quantized weights carry scales.
    unpack_weights(tree, keep_integers)
    for editor in GraphEditor.of_all(tree):
        for operator in editor.take_operators():
            editor.graph.operators.append(operator)
            _add_bias(editor, operator)
            _split_activation(editor, operator)


def _add_bias(editor: GraphEditor, operator: Any) -> None:
    axis, tensors = _CHANNEL_AXES.get(opcode(editor.tree, operator)), editor.graph.tensors
    lacks_one = axis is not None and max(operator.inputs[2:], default=-1) < 0
    if lacks_one and tensors[operator.inputs[0]].type == Type.FLOAT32:
        operator.inputs[2:] = [editor.constant(np.zeros(tensors[operator.inputs[1]].shape[axis]))]


def _split_activation(editor: GraphEditor, operator: Any) -> None:
    activation = fused_activation(editor.tree, operator)
    refused = activation in _ACTIVATIONS and opcode(editor.tree, operator) in _FUSING_NOTHING
    if refused or activation == Activation.TANH:
        results, operator.outputs = operator.outputs, [editor.twin(operator.outputs[0], "float32")]
        operator.builtinOptions.fusedActivationFunction = Activation.NONE
        editor.operator(_ACTIVATIONS[activation], operator.outputs, results)


def _append_runnable(editor: GraphEditor, operator: Any) -> None:
    """LiteRT has no kernel for ONE's 16-bit weights. Floats are exact enough to stand in for it."""
    tensors, tree = editor.graph.tensors, editor.tree
    is_layer = opcode(tree, operator) in _WEIGHTED
    if not is_layer or tensors[operator.inputs[1]].type != Type.INT16:
        editor.graph.operators.append(operator)
        return
    for position, index in enumerate(operator.inputs):
        if index >= 0 and has_scale(tensors[index]):
            if is_constant(tree, tensors[index]):
                operator.inputs[position] = editor.constant(as_floats(editor, tensors[index]))
            else:
                operator.inputs[position] = editor.twin(index, "float32")
                editor.operator(Op.DEQUANTIZE, [index], [operator.inputs[position]])
    results, operator.outputs = operator.outputs, [editor.twin(operator.outputs[0], "float32")]
    editor.graph.operators.append(operator)
    editor.operator(Op.QUANTIZE, operator.outputs, results)
