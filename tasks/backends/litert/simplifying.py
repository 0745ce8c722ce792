"""Rules that make a float .tflite or .circle model simpler, and keep what it computes."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.equal_forms import use_equal_forms
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, ints, opcode, text
from calispan.tasks.backends.litert.obstacles import Activation
from calispan.tasks.backends.litert.preparing import finished
from calispan.tasks.models.files import ModelFiles

_ACTIVATIONS = {
    Op.RELU: Activation.RELU,
    Op.RELU6: Activation.RELU6,
    Op.RELU_N1_TO_1: Activation.RELU_N1_TO_1,
}
_CONVOLUTIONS = (Op.CONV_2D, Op.DEPTHWISE_CONV_2D)
_WITHOUT_OPTIONS = {
    Op.ADD: schema.AddOptionsT,
    Op.SUB: schema.SubOptionsT,
    Op.MUL: schema.MulOptionsT,
}
_FUSING = (*_CONVOLUTIONS, Op.FULLY_CONNECTED, *_WITHOUT_OPTIONS)


def simplify(prepared: ModelFiles, rules: Collection[str], kept: Collection[str]) -> bytes | None:
    tree = flatbuffer.parse(prepared.content, prepared.model.label)
    before = _operators(tree)
    for editor in GraphEditor.of_all(tree):
        tensors = enumerate(editor.graph.tensors)
        needed = {index for index, tensor in tensors if text(tensor.name) in kept}
        for rule in (rule for name, rule in RULES.items() if name in rules):
            rule(editor, needed)
        use_equal_forms(editor, rules)
    return None if _operators(tree) == before else finished(tree, prepared)


def _operators(tree: Any) -> list[Any]:
    return [operator for graph in tree.subgraphs for operator in graph.operators]


def _drop_dead(editor: GraphEditor, needed: Collection[int]) -> None:
    editor.drop_unread_operators(needed)


def _merging(merge: Callable[[GraphEditor, Any, Any], Any]) -> Callable[..., None]:
    """`merge` takes an operator and its only reader. It gives the one that is needless, if any."""

    def rule(editor: GraphEditor, needed: Collection[int]) -> None:
        graph, makers, gone = editor.graph, dict[int, Any](), set()
        reads = Counter(x for operator in graph.operators for x in operator.inputs)
        reads.update([*graph.outputs, *needed])
        for operator in graph.operators:
            source = next(iter(operator.inputs), -1)
            alone = source in makers and reads[source] == 1
            if alone and graph.tensors[source].type == Type.FLOAT32:
                gone.add(id(merge(editor, makers[source], operator)))
            maker = makers[source] if id(operator) in gone else operator
            makers |= dict.fromkeys(operator.outputs, maker)
        graph.operators = [operator for operator in graph.operators if id(operator) not in gone]

    return rule


def _activation(editor: GraphEditor, first: Any, second: Any) -> Any:
    """XNNPACK has no lone ReLU in int8, so each one would split the model."""
    code, activation = opcode(editor.tree, first), _ACTIVATIONS.get(opcode(editor.tree, second))
    if code not in _FUSING or not activation:
        return None
    if first.builtinOptions is None and code in _WITHOUT_OPTIONS:
        editor.set_options(first, _WITHOUT_OPTIONS[code]())
    if getattr(first.builtinOptions, "fusedActivationFunction", None) != Activation.NONE:
        return None
    first.builtinOptions.fusedActivationFunction, first.outputs = activation, second.outputs
    return second


def _pad(editor: GraphEditor, first: Any, second: Any) -> Any:
    """A convolution can only pad by as much as keeps the size."""
    tree, tensors, options = editor.tree, editor.graph.tensors, second.builtinOptions
    if opcode(tree, first) != Op.PAD or opcode(tree, second) not in _CONVOLUTIONS:
        return None
    source, pads = tensors[first.inputs[0]], constant_value(tree, tensors[first.inputs[1]])
    if pads is None or getattr(options, "padding", None) != schema.Padding.VALID:
        return None
    same = []
    for size, kernel, stride, dilation in zip(
        (ints(source.shapeSignature) or source.shape)[1:3],
        tensors[second.inputs[1]].shape[1:3],
        (options.strideH, options.strideW),
        (options.dilationHFactor, options.dilationWFactor),
        strict=True,
    ):
        if size < 0 and stride > 1:
            return None
        total = max(0, (kernel - 1) * dilation - (size - 1) % stride)
        same.append([total // 2, total - total // 2])
    if pads.tolist() != [[0, 0], *same, [0, 0]]:
        return None
    options.padding, second.inputs[0] = schema.Padding.SAME, first.inputs[0]
    return first


RULES = {"dead code": _drop_dead, "activations": _merging(_activation), "pads": _merging(_pad)}
