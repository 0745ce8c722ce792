"""Fit a quantized .circle model to ONE's runtime, onert. This is of its CPU backend, at 0.1.0."""

from collections.abc import Collection

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, grid_of, opcode
from calispan.tasks.schemes.format import Grid

_OTHER = {"int8": ("uint8", 128), "uint8": ("int8", -128)}


def reroute_quantizing(editor: GraphEditor, only: Collection[int] | None = None) -> None:
    """onert's QUANTIZE turns floats into uint8 even where the tensor is int8, which silently cuts
    off every negative step. It also refuses to stay within one type. It is right between the two.
    """
    for operator in editor.take_operators():
        if opcode(editor.tree, operator) == Op.QUANTIZE and (
            only is None or operator.inputs[0] in only
        ):
            source, target = (
                editor.graph.tensors[x[0]] for x in (operator.inputs, operator.outputs)
            )
            grid = grid_of(target)
            faulty = source.type == Type.FLOAT32 and target.type == Type.INT8
            if grid and grid.dtype in _OTHER and (faulty or source.type == target.type):
                dtype, shift = _OTHER[grid.dtype]
                step = editor.twin(
                    operator.outputs[0], dtype, Grid(dtype, grid.scale, grid.zero_point + shift)
                )
                editor.operator(Op.QUANTIZE, operator.inputs, [step])
                operator.inputs = [step]
        editor.graph.operators.append(operator)
