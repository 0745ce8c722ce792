"""Change a float model: into a form that ai-edge-quantizer gets right, or by edits."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.apply_edits import edited, mark_rescaled
from calispan.tasks.backends.litert.attachments import with_attachments_of
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, opcode
from calispan.tasks.backends.litert.inlining import inline_composites, push_constants
from calispan.tasks.backends.litert.running_copy import make_plain
from calispan.tasks.backends.litert.weights import load_tree
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.scheme import Scheme

# These list operators or tensors by position, and so no longer hold once any is added.
_BY_POSITION = (
    *(b"ONE_source_table", b"ONE_op_table", b"ONE_execution_plan_table"),
    *(b"OfflineMemoryAllocation", b"model_control_dependencies"),
)


def prepare(loaded: ModelFiles, scheme: Scheme) -> bytes:
    tree = load_tree(loaded)
    flatbuffer.name_uniquely(tree)  # First, so that names do not depend on what is added.
    # With float16 weights, the quantizer reports success on a model that will not load.
    make_plain(tree)
    inline_composites(tree)
    push_constants(tree)
    tree.metadata = [x for x in tree.metadata or () if x.name not in _BY_POSITION] or None
    return finished(tree, loaded)


def edit(prepared: ModelFiles, edits: Edits) -> bytes:
    tree = edited(prepared, edits)
    mark_rescaled(tree, edits)
    return finished(tree, prepared)


def finished(tree: Any, original: ModelFiles) -> bytes:
    tidy(tree)
    content = flatbuffer.serialise(tree, original.content[4:8])
    return with_attachments_of(original.content, content)


def tidy(tree: Any) -> None:
    for editor in GraphEditor.of_all(tree):
        _products_to_layers(editor)
    flatbuffer.name_uniquely(tree)  # The quantizer knows tensors by name.
    tree.signatureDefs = tree.signatureDefs or []  # It fails where there is no list.
    GraphEditor(tree).drop_unused()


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
