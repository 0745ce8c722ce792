"""Change a float .tflite model: into a form that ai-edge-quantizer gets right, or by edits."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.attachments import with_attachments_of
from calispan.tasks.backends.litert.editing import edited, mark_rescaled
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, opcode
from calispan.tasks.backends.litert.running_copy import fold_float16_weights
from calispan.tasks.core.edits import Edits
from calispan.tasks.core.model import Loaded


def prepare(loaded: Loaded, dtype: str) -> bytes:
    tree = flatbuffer.parse(loaded.content, loaded.model.label)
    # With float16 weights, the quantizer reports success on a model that will not load.
    fold_float16_weights(tree)
    return finished(GraphEditor(tree), loaded)


def edit(prepared: Loaded, edits: Edits) -> bytes:
    editor = edited(prepared, edits)
    mark_rescaled(editor, edits)
    return finished(editor, prepared)


def finished(editor: GraphEditor, original: Loaded) -> bytes:
    _products_to_layers(editor)
    flatbuffer.name_uniquely(editor.tree)  # The quantizer knows tensors by name.
    editor.tree.signatureDefs = editor.tree.signatureDefs or []  # It fails where there is no list.
    editor.drop_unused()
    return with_attachments_of(original.content, flatbuffer.serialise(editor.tree))


def _products_to_layers(editor: GraphEditor) -> None:
    """LiteRT's BATCH_MATMUL cannot take a scale per channel, and FULLY_CONNECTED can."""
    for operator in editor.take_operators():
        matrix = _weights_of_product(editor, operator)
        if matrix is None:
            editor.graph.operators.append(operator)
        else:
            inputs = [
                operator.inputs[0],
                editor.constant(matrix),
                editor.constant(np.zeros(len(matrix))),
            ]
            options = schema.FullyConnectedOptionsT(keepNumDims=True)
            editor.operator(Op.FULLY_CONNECTED, inputs, operator.outputs, options)


def _weights_of_product(editor: GraphEditor, operator: Any) -> Any:
    options = operator.builtinOptions
    if opcode(editor.tree, operator) != Op.BATCH_MATMUL or getattr(options, "adjX", False):
        return None
    data, weights = (editor.graph.tensors[index] for index in operator.inputs)
    values = constant_value(editor.tree, weights) if weights.type == Type.FLOAT32 else None
    if values is None or values.ndim > len(data.shape) or set(values.shape[:-2]) - {1}:
        return None
    matrix = values.reshape(values.shape[-2:])
    return matrix if getattr(options, "adjY", False) else matrix.T
