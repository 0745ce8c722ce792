"""Give a quantized .tflite model float inputs and outputs, and float copies of its tensors."""

from collections.abc import Collection
from dataclasses import replace

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.describe import FLOAT_TYPES, describe
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, text
from calispan.tasks.backends.litert.onert import reroute_quantizing
from calispan.tasks.backends.litert.subgraphs import observed_subgraphs
from calispan.tasks.backends.protocol import FloatView
from calispan.tasks.models.files import ModelFiles


def float_view(
    loaded: ModelFiles, float_inputs: Collection[int], names: Collection[str]
) -> FloatView:
    model, content = loaded
    tree = flatbuffer.parse(content, model.label)
    for number in observed_subgraphs(tree):
        is_entry = number == model.entry
        _adapt(GraphEditor(tree, number), float_inputs if is_entry else (), names, is_entry)
    adapted = flatbuffer.serialise(tree, content[4:8])
    described = replace(describe(model.path, adapted), label=model.label, state=model.state)
    columns = {t.name: column for column, t in enumerate(described.tensors) if t.name in names}
    return FloatView(ModelFiles(described.entered_by(model.signature), adapted), columns)


def with_float_ends(content: bytes) -> bytes:
    """A .circle for onert's Python interface, which takes and gives only floats."""
    editor = GraphEditor(flatbuffer.parse(content, "the model"))
    _adapt(editor, range(len(editor.graph.inputs)), (), True)
    reroute_quantizing(editor, only=editor.graph.inputs)
    flatbuffer.name_uniquely(editor.tree)  # It crashes on a tensor that has no name.
    return flatbuffer.serialise(editor.tree, content[4:8])


def _adapt(
    editor: GraphEditor, float_inputs: Collection[int], names: Collection[str], is_entry: bool
) -> None:
    graph, operators = editor.graph, editor.take_operators()
    copies: dict[int, int] = {}

    def is_quantized(index: int) -> bool:
        tensor = graph.tensors[index]
        return index >= 0 and tensor.type not in FLOAT_TYPES and flatbuffer.has_scale(tensor)

    def copy_out(index: int) -> None:
        name = graph.tensors[index].name
        if is_quantized(index) and ((is_entry and index in graph.outputs) or text(name) in names):
            copies[index] = editor.twin(index, "float32")
            graph.tensors[copies[index]].name = name
            editor.operator(Op.DEQUANTIZE, [index], [copies[index]])

    for position, index in enumerate(graph.inputs):
        if position in float_inputs and is_quantized(index):
            graph.inputs[position] = editor.twin(index, "float32")
            editor.operator(Op.QUANTIZE, [graph.inputs[position]], [index])
        copy_out(index)
    for operator in operators:
        graph.operators.append(operator)
        for index in operator.outputs:
            copy_out(index)
    if is_entry:
        graph.outputs = [copies.get(index, index) for index in graph.outputs]
