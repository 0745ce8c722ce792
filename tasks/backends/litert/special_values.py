"""Correct the XNNPACK kernels that return wrong numbers for special values.

XNNPACK gives EXP(NaN) = 0, LOG(NaN) = 88.8, LOG(inf) = 88.4 and RSQRT(0) = NaN. Each case trips
the guard, so only the exact session pays for the correction. Ordinary values are unchanged.
"""

from typing import Any

import numpy as np

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, opcode


def repair_special_values(tree: Any) -> None:
    editor = GraphEditor(tree)
    for operator in editor.take_operators():
        editor.graph.operators.append(operator)
        code = opcode(tree, operator)
        if code not in (Op.EXP, Op.LOG, Op.RSQRT):
            continue
        (x,), (result,) = operator.inputs, operator.outputs
        tensor = editor.graph.tensors[result]
        if tensor.type != Type.FLOAT32:
            continue
        operator.outputs = [editor.tensor(tensor.shape)]
        ordinary, infinity = editor.tensor(tensor.shape, Type.BOOL), editor.constant(np.inf)
        if code == Op.RSQRT:
            editor.operator(Op.NOT_EQUAL, [x, editor.constant(0)], [ordinary])
        else:
            editor.operator(Op.LESS, [x, infinity], [ordinary])
        special = infinity if code == Op.RSQRT else x
        editor.operator(Op.SELECT_V2, [ordinary, operator.outputs[0], special], [result])
