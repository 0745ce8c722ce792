"""Operators that have an integer kernel, although ai-edge-quantizer passes over them.

They are for hardware with no floats. On a processor, XNNPACK runs most of them only in float.
"""

from collections.abc import Mapping

import numpy as np

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import (
    Op,
    Type,
    constant_value,
    grid_of,
    operator_name,
    text,
)
from calispan.tasks.schemes.format import Format, Grid
from calispan.tasks.targets.recipe import Recipe

_SAME_GRID = (
    "DEPTH_TO_SPACE",
    "SQUEEZE",
    "EXPAND_DIMS",
    "TILE",
    "REVERSE_V2",
    "REDUCE_MAX",
    "ARG_MAX",
)
_OWN_GRID = ("PRELU", "LEAKY_RELU", "RELU6", "ABS", "EXP", "MINIMUM")
_IN_INT8_ONLY = ("PRELU", "DEPTH_TO_SPACE", "ARG_MAX", "TILE", "REVERSE_V2")


def quantize_others(editor: GraphEditor, recipe: Recipe) -> None:
    """Each comes to lie between a QUANTIZE and a DEQUANTIZE, which `io_types` then cancels."""
    tensors, sources = editor.graph.tensors, dict[int, Grid]()
    for operator in editor.take_operators():
        op_type, (result, *_) = operator_name(editor.tree, operator), operator.outputs or [0]
        name, given = text(tensors[result].name), [x for x in operator.inputs if x >= 0]
        own, floats = (
            recipe.scheme(name).activations,
            [x for x in given if tensors[x].type == Type.FLOAT32],
        )
        if op_type == "DEQUANTIZE" and (grid := grid_of(tensors[given[0]])):
            sources[result] = grid
        has_kernel = (
            op_type in (*_SAME_GRID, *_OWN_GRID)
            and own
            and (own.bits == 8 or op_type not in _IN_INT8_ONLY)
        )
        if not own or not has_kernel or not floats:
            editor.graph.operators.append(operator)
            continue
        grids = {x: _grid(editor, x, own, recipe, sources) for x in floats}
        made = grids[floats[0]] if op_type in _SAME_GRID else own.grid(*recipe.ranges[name])
        for index, grid in grids.items():
            grid = made if op_type == "MINIMUM" else grid
            if (values := constant_value(editor.tree, tensors[index])) is None:
                editor.operator(Op.QUANTIZE, [index], [new := editor.twin(index, grid.dtype, grid)])
            else:
                new = editor.constant(own.quantize(values, *grid[1:]), grid.dtype)
                editor.set_scales(new, [grid.scale], grid.zero_point)
            operator.inputs = [new if x == index else x for x in operator.inputs]
        editor.graph.operators.append(operator)
        if tensors[result].type == Type.FLOAT32:
            operator.outputs, sources[result] = [editor.twin(result, made.dtype, made)], made
            tensors[-1].name, tensors[result].name = (
                tensors[result].name,
                b"%s_dequant" % name.encode(),
            )
            editor.operator(Op.DEQUANTIZE, operator.outputs, [result])


def _grid(
    editor: GraphEditor, index: int, own: Format, recipe: Recipe, sources: Mapping[int, Grid]
) -> Grid:
    tensor = editor.graph.tensors[index]
    if index in sources and sources[index].dtype == own.dtype:
        return sources[index]
    if (values := constant_value(editor.tree, tensor)) is not None:
        return own.grid(np.min(values), np.max(values))
    name = text(tensor.name)
    return own.grid(
        *recipe.ranges[name if name in recipe.ranges else name.removesuffix("_dequant")]
    )
