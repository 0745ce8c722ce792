"""Write an operator that a target lacks as another, which gives the same."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, ints, operator_name
from calispan.tasks.backends.litert.obstacles import Activation


def use_equal_forms(editor: GraphEditor, op_types: Collection[str]) -> None:
    for operator in editor.take_operators():
        name, count = operator_name(editor.tree, operator), len(editor.graph.operators)
        wanted = name in FORMS and name in op_types
        if wanted and editor.graph.tensors[operator.inputs[0]].type == Type.FLOAT32:
            FORMS[name](editor, operator)
        if len(editor.graph.operators) == count:
            editor.graph.operators.append(operator)


def _rectifier(activation: int, editor: GraphEditor, operator: Any) -> None:
    inputs = [operator.inputs[0], editor.constant(1)]
    editor.operator(Op.MUL, inputs, operator.outputs, schema.MulOptionsT(activation))


def _product(editor: GraphEditor, operator: Any, factor: int) -> None:
    options = schema.MulOptionsT(getattr(operator.builtinOptions, "fusedActivationFunction", 0))
    editor.operator(Op.MUL, [operator.inputs[0], factor], operator.outputs, options)


def _quotient(editor: GraphEditor, operator: Any) -> None:
    divisor = constant_value(editor.tree, editor.graph.tensors[operator.inputs[1]])
    if divisor is not None and divisor.all():
        _product(editor, operator, editor.constant(1 / divisor))


def _sloped(editor: GraphEditor, operator: Any) -> None:
    """relu(x) - slope * relu(-x)"""
    source = operator.inputs[0]
    if (slopes := constant_value(editor.tree, editor.graph.tensors[operator.inputs[1]])) is None:
        return

    def times(index: int, factor: Any, activation: int) -> int:
        result, inputs = editor.twin(source, "float32"), [index, editor.constant(factor)]
        editor.operator(Op.MUL, inputs, [result], schema.MulOptionsT(activation))
        return result

    below = times(times(source, -1, Activation.RELU), -slopes, Activation.NONE)
    editor.operator(
        Op.ADD, [times(source, 1, Activation.RELU), below], operator.outputs, schema.AddOptionsT()
    )


def _reshaping(editor: GraphEditor, operator: Any) -> None:
    result = editor.graph.tensors[operator.outputs[0]]
    shape = ints(result.shapeSignature) or result.shape
    if shape and shape.count(-1) <= 1:
        inputs = [operator.inputs[0], editor.constant(shape, np.int32)]
        editor.operator(Op.RESHAPE, inputs, operator.outputs)


FORMS: dict[str, Callable[[GraphEditor, Any], None]] = {
    "RELU": partial(_rectifier, Activation.RELU),
    "RELU6": partial(_rectifier, Activation.RELU6),
    "RELU_N1_TO_1": partial(_rectifier, Activation.RELU_N1_TO_1),
    "SQUARE": lambda editor, operator: _product(editor, operator, operator.inputs[0]),
    "NEG": lambda editor, operator: _product(editor, operator, editor.constant(-1)),
    "PRELU": _sloped,
    "DIV": _quotient,
    "SQUEEZE": _reshaping,
    "EXPAND_DIMS": _reshaping,
}
