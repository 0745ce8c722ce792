"""Operators that compute the same in float as those they replace, and lose less in int8."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, constant_value, ints, opcode, text
from calispan.tasks.targets.recipe import Recipe

_ROOM = 1.1  # A grid may reach a little beyond its range.


def global_pools_to_means(editor: GraphEditor) -> None:
    """An average pool must keep its input's scale, though averages are far narrower. A MEAN has a
    scale of its own.
    """
    for operator in editor.take_operators():
        if opcode(editor.tree, operator) == Op.AVERAGE_POOL_2D:
            source, options = editor.graph.tensors[operator.inputs[0]], operator.builtinOptions
            size = (ints(source.shapeSignature) or source.shape)[1:3]
            whole = size == [options.filterHeight, options.filterWidth]
            single = editor.graph.tensors[operator.outputs[0]].shape[1:3] == [1, 1]
            if whole and single and not options.fusedActivationFunction:
                inputs = [operator.inputs[0], editor.constant([1, 2], np.int32)]
                editor.operator(Op.MEAN, inputs, operator.outputs, schema.ReducerOptionsT(True))
                continue
        editor.graph.operators.append(operator)


def clip_addends(editor: GraphEditor, recipe: Recipe) -> None:
    """Cut a mask down to what saturates the sum. The kernel overflows on scales too far apart."""
    tensors = editor.graph.tensors
    for operator in editor.graph.operators:
        name = text(tensors[operator.outputs[0]].name) if operator.outputs else ""
        for side in range(2 * (opcode(editor.tree, operator) == Op.ADD and name in recipe.static)):
            values = constant_value(editor.tree, tensors[operator.inputs[side]])
            other = recipe.ranges.get(text(tensors[operator.inputs[1 - side]].name))
            if values is not None and other and name in recipe.ranges:
                reach = _ROOM * (np.abs(recipe.ranges[name]).max() + np.abs(other).max())
                if np.abs(values).max() > reach:
                    operator.inputs[side] = editor.constant(values.clip(-reach, reach))
