"""Operators that compute the same in float as those they replace, and lose less in int8."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, ints, opcode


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
