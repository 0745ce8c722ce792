"""Fit a quantized .circle model to ONE's runtime, onert. This is of its CPU backend, at 0.1.0."""

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, grid_of, opcode, operator_name
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.format import Grid
from calispan.tasks.support.errors import listing

_IN_FLOAT_ONLY = {"DIV", "PACK", "RELU", "STRIDED_SLICE"}
_LACKING = {
    "uint8": _IN_FLOAT_ONLY,
    "int8": {
        *_IN_FLOAT_ONLY,
        *("BATCH_MATMUL", "FULLY_CONNECTED", "GATHER", "LOGISTIC", "MAX_POOL_2D", "MEAN", "RSQRT"),
        *("SLICE", "SQUARED_DIFFERENCE", "SUM", "TANH", "TRANSPOSE", "MAXIMUM", "MINIMUM"),
    },
}
_OTHER = {"int8": ("uint8", 128), "uint8": ("int8", -128)}


def reroute_quantizing(editor: GraphEditor) -> None:
    """onert's QUANTIZE turns floats into uint8 even where the tensor is int8, which silently cuts
    off every negative step. It also refuses to stay within one type. It is right between the two.
    """
    for operator in editor.take_operators():
        if opcode(editor.tree, operator) == Op.QUANTIZE:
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


def caveat(quantized: ModelFiles) -> str:
    tree = flatbuffer.parse(quantized.content, quantized.model.label)
    made = {
        (grid.dtype, operator_name(tree, operator))
        for graph in tree.subgraphs
        for operator in graph.operators
        if operator.outputs and (grid := grid_of(graph.tensors[operator.outputs[0]]))
    }
    if any(dtype == "int16" for dtype, _ in made):
        return "onert's CPU backend has no int16 kernels. For it, use --dtype uint8."
    lacking = sorted((dtype, name) for dtype, name in made if name in _LACKING[dtype])
    if not lacking:
        return ""
    dtype, names = lacking[0][0], [name for _, name in lacking]
    other = "" if _IN_FLOAT_ONLY.intersection(names) else ", or use --dtype uint8"
    return (
        f"onert's CPU backend has no {dtype} {listing(names, 20)}. To run the model there, add "
        f"{' '.join(f'--keep-float {name}' for name in names)}{other}."
    )
