"""Rewrite circle's normalisation operators as ones that LiteRT has.

Each ends in the original output tensor, so results stay keyed by the original operator.
"""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, operator_name

LOWERED = ("INSTANCE_NORM", "RMS_NORM")


def lower_circle_operators(tree: Any) -> None:
    for subgraph in range(len(tree.subgraphs)):
        editor = GraphEditor(tree, subgraph)
        for operator in editor.take_operators():
            name = operator_name(tree, operator)
            if name in LOWERED:
                _lower_norm(editor, operator, centred=name == "INSTANCE_NORM")
            else:
                editor.graph.operators.append(operator)
    for code in tree.operatorCodes:  # LiteRT looks up every listed code, used or not.
        code.builtinCode = code.builtinCode if code.builtinCode >= 0 else Op.ADD


def _lower_norm(editor: GraphEditor, operator: Any, centred: bool) -> None:
    x, *parameters = (index for index in operator.inputs if index >= 0)
    shape = editor.graph.tensors[x].shape
    axes = [len(shape) - 1]
    if centred and len(shape) == 4:  # NHWC.
        axes = [1, 2]
    elif centred and len(shape) == 3:  # ONE puts channels before the length.
        column = editor.constant([-1, 1], np.int32)
        parameters = [editor.apply(Op.RESHAPE, [p, column], [shape[1], 1]) for p in parameters]
    elif centred:
        raise ValueError(f"INSTANCE_NORM needs a tensor of rank 3 or 4, not {len(shape)}.")
    reduced = [1 if axis in axes else length for axis, length in enumerate(shape)]

    def mean(tensor: int) -> int:
        inputs = [tensor, editor.constant(axes, np.int32)]
        return editor.apply(Op.MEAN, inputs, reduced, schema.ReducerOptionsT(keepDims=True))

    if centred:
        x = editor.apply(Op.SUB, [x, mean(x)], shape, schema.SubOptionsT())
    epsilon = editor.constant(getattr(operator.builtinOptions, "epsilon", 0))
    power = mean(editor.apply(Op.SQUARE, [x], shape))
    power = editor.apply(Op.ADD, [power, epsilon], reduced, schema.AddOptionsT())
    x = editor.apply(
        Op.MUL, [x, editor.apply(Op.RSQRT, [power], reduced)], shape, schema.MulOptionsT()
    )
    gamma, *beta = parameters
    x = editor.apply(Op.MUL, [x, gamma], shape, schema.MulOptionsT())
    activation = schema.AddOptionsT(getattr(operator.builtinOptions, "fusedActivationFunction", 0))
    editor.operator(Op.ADD, [x, *(beta or [editor.constant(0)])], operator.outputs, activation)
