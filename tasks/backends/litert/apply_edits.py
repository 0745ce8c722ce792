"""Make edits to a float .tflite or .circle model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, text
from calispan.tasks.backends.litert.graph import LAYERS
from calispan.tasks.graph.edits import EQUALISED, Edits, InputEdit, LayerEdit
from calispan.tasks.graph.rotation import hadamard
from calispan.tasks.models.files import ModelFiles

_DATA = 0  # Of every layer that steps can tune.


def edited(prepared: ModelFiles, edits: Edits) -> Any:
    tree = flatbuffer.parse(prepared.content, prepared.model.label)
    for editor in GraphEditor.of_all(tree):
        _edit(editor, edits)
    return tree


def _edit(editor: GraphEditor, edits: Edits) -> None:
    graph, smoothed = editor.graph, {}
    places = {text(tensor.name): index for index, tensor in enumerate(graph.tensors)}
    absorbing: dict[str, Any] = {}
    for operator in editor.take_operators():
        outputs = [text(graph.tensors[index].name) for index in operator.outputs]
        name = next(iter(outputs), "")
        if outputs and all(output in edits.constants for output in outputs):
            for index, output in zip(operator.outputs, outputs, strict=True):
                _fill(editor, index, edits.constants[output])
            continue
        if name in absorbing:
            _absorb(editor, absorbing[name], operator)
            continue
        source = text(graph.tensors[operator.inputs[_DATA]].name) if operator.inputs else ""
        if source in edits.inputs and name in edits.inputs[source].readers:
            if source not in smoothed:
                smoothed[source] = _smooth(editor, operator.inputs[_DATA], edits.inputs[source])
            operator.inputs[_DATA] = smoothed[source]
        if edit := edits.layers.get(name):
            _edit_layer(editor, operator, name, edit, places)
            absorbing |= dict.fromkeys(edit.absorbed, operator)
        graph.operators.append(operator)
    if edits.constants or any(edit.source for edit in edits.layers.values()):
        editor.drop_unread_operators()


def _absorb(editor: GraphEditor, layer: Any, operator: Any) -> None:
    layer.outputs = operator.outputs
    if activation := getattr(operator.builtinOptions, "fusedActivationFunction", 0):
        if layer.builtinOptions is None:  # Only a product can do without.
            editor.set_options(layer, schema.FullyConnectedOptionsT())
        layer.builtinOptions.fusedActivationFunction = activation


def mark_rescaled(tree: Any, edits: Edits) -> None:
    for tensor in (tensor for graph in tree.subgraphs for tensor in graph.tensors):
        if text(tensor.name) in edits.rescaled:
            tensor.name += EQUALISED.encode()


def _fill(editor: GraphEditor, index: int, values: Any) -> None:
    tensor = editor.graph.tensors[index]
    editor.fill(index, values.astype(flatbuffer.DTYPES[tensor.type]))
    tensor.shape, tensor.sparsity = list(values.shape), None


def _smooth(editor: GraphEditor, index: int, edit: InputEdit) -> int:
    source = _rotate(editor, index, edit.rotation) if edit.rotation else index
    result = editor.twin(index, "float32")
    editor.operator(Op.MUL, [source, editor.constant(edit.scale)], [result], schema.MulOptionsT())
    if edit.offset is not None:
        inputs, result = [result, editor.constant(edit.offset)], editor.twin(index, "float32")
        editor.operator(Op.ADD, inputs, [result], schema.AddOptionsT())
    editor.graph.tensors[result].name = editor.graph.tensors[index].name + edit.suffix.encode()
    return result


def _rotate(editor: GraphEditor, index: int, size: int) -> int:
    tensor = editor.graph.tensors[index]
    rows = [math.prod(tensor.shape) // size, size]
    groups = editor.apply(Op.RESHAPE, [index, editor.constant([-1, size], np.int32)], rows)
    inputs = [groups, editor.constant(hadamard(size)), editor.constant(np.zeros(size))]
    mixed = editor.apply(Op.FULLY_CONNECTED, inputs, rows, schema.FullyConnectedOptionsT())
    if -1 in flatbuffer.ints(tensor.shapeSignature):
        shape = editor.tensor([len(tensor.shape)], Type.INT32)
        editor.operator(Op.SHAPE, [index], [shape], schema.ShapeOptionsT(Type.INT32))
    else:
        shape = editor.constant(tensor.shape, np.int32)
    result = editor.twin(index, "float32")
    editor.operator(Op.RESHAPE, [mixed, shape], [result])
    return result


def _edit_layer(
    editor: GraphEditor, operator: Any, name: str, edit: LayerEdit, places: Mapping[str, int]
) -> None:
    """Into new tensors, since other layers may share the old ones."""
    tensors, layer = editor.graph.tensors, LAYERS[flatbuffer.operator_name(editor.tree, operator)]
    assert layer.bias is not None
    if edit.bias is not None or not layer.data:  # A transposed convolution takes no empty bias.
        operator.inputs += [-1] * (layer.bias + 1 - len(operator.inputs))
    if edit.source:
        operator.inputs[layer.data] = places[edit.source]
    stored = np.asarray(constant_value(editor.tree, tensors[operator.inputs[layer.weights]]))
    weights = edit.weights(stored) if edit.weights else None
    for place, part, values in (
        (layer.weights, "weights", weights),
        (layer.bias, "bias", edit.bias),
    ):
        if values is not None:
            operator.inputs[place] = editor.constant(values)
            tensors[-1].name = f"{name[:200]}/{part}".encode()
