"""ai-edge-quantizer reads only .tflite. To it, circle's own operators are custom ones."""

from typing import Any

from calispan.tasks.backends.litert.flatbuffer import Op, opcode

_MARK = b"calispan-circle-%d"
Hidden = dict[bytes, tuple[int, Any]]


def hide_circle_operators(tree: Any) -> Hidden:
    """Returns their options, by the name of each one's output."""
    hidden = {}
    for graph in tree.subgraphs:
        for operator in graph.operators:
            if opcode(tree, operator) < 0:
                name = graph.tensors[operator.outputs[0]].name
                hidden[name] = operator.builtinOptionsType, operator.builtinOptions
                operator.builtinOptionsType, operator.builtinOptions = 0, None
    for code in tree.operatorCodes:
        if code.builtinCode < 0:
            code.builtinCode, code.customCode = Op.CUSTOM, _MARK % -code.builtinCode
    return hidden


def restore_circle_operators(tree: Any, hidden: Hidden) -> None:
    for code in tree.operatorCodes:
        mark, _, number = (code.customCode or b"").rpartition(b"-")
        if mark and mark + b"-%d" == _MARK:
            code.builtinCode, code.customCode = -int(number), None
    for graph in tree.subgraphs:
        for operator in graph.operators:
            if opcode(tree, operator) < 0:
                options = hidden[graph.tensors[operator.outputs[0]].name]
                operator.builtinOptionsType, operator.builtinOptions = options
