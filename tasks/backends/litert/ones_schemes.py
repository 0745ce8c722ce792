"""Bring a quantized model into one of ONE's schemes, with the arithmetic of ONE's quantizer."""

from collections.abc import Mapping

import numpy as np

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import (
    Op,
    Type,
    constant_value,
    grid_of,
    opcode,
    text,
)
from calispan.tasks.graph import Graph
from calispan.tasks.schemes.format import Grid
from calispan.tasks.schemes.scheme import INT8, ONES_UINT8
from calispan.tasks.targets.recipe import Recipe

FIXED_INT16 = {
    Op.SOFTMAX: Grid("int16", 1 / 32767, 0),
    Op.LOGISTIC: Grid("int16", 1 / 32768, 0),
    Op.TANH: Grid("int16", 1 / 32768, 0),
}
FIXED_UINT8 = {
    Op.SOFTMAX: Grid("uint8", 1 / 255, 0),
    Op.LOGISTIC: Grid("uint8", 1 / 256, 0),
    Op.TANH: Grid("uint8", 2 / 256, 128),
}


def make_unsigned(editor: GraphEditor, graph: Graph, recipe: Recipe) -> None:
    """Tensors that shared a grid, as a reshape's must, still do."""
    tensors, better = editor.graph.tensors, {}
    for tensor in tensors:
        grid, name = grid_of(tensor), text(tensor.name)
        ends = recipe.ranges.get(name) or recipe.ranges.get(name.removesuffix("_quantized"))
        if grid and ends and np.isclose(grid.scale, INT8.grid(*ends).scale, 1e-5, 0):
            better[grid] = ONES_UINT8.grid(*ends)
    fixed = _fixed_grids(editor, FIXED_UINT8)
    for index, tensor in enumerate(tensors):
        if (
            (grid := grid_of(tensor))
            and grid.dtype == "int8"
            and len(tensor.quantization.scale) == 1
        ):
            if (values := constant_value(editor.tree, tensor)) is not None:
                editor.fill(index, values.view(np.uint8) ^ 128)
            new = (
                fixed.get(index)
                or better.get(grid)
                or grid._replace(zero_point=grid.zero_point + 128)
            )
            tensor.type = Type.UINT8
            editor.set_scales(index, [new.scale], new.zero_point)


def set_ones_softmax(editor: GraphEditor) -> None:
    """In int16, that is the one grid on which ONE and LiteRT differ."""
    for index, grid in _fixed_grids(editor, FIXED_INT16).items():
        editor.set_scales(index, [grid.scale])


def _fixed_grids(editor: GraphEditor, fixed: Mapping[int, Grid]) -> dict[int, Grid]:
    """By tensor, since a softmax and a logistic share their grid in int8, but not in uint8."""
    graph, found = editor.graph, {}
    for code, grid in fixed.items():
        made = (x.outputs[0] for x in graph.operators if opcode(editor.tree, x) == code)
        waiting = [index for index in made if grid_of(graph.tensors[index])]
        for index in waiting:  # And all that are tied to it, as a reshape's result is.
            found[index], own = grid, grid_of(graph.tensors[index])
            for operator in graph.operators:
                touched = [x for x in operator.inputs + operator.outputs if x >= 0]
                tied = [x for x in touched if grid_of(graph.tensors[x]) == own]
                if (
                    index in tied
                    and operator.outputs[0] in tied
                    and opcode(editor.tree, operator) not in fixed
                ):
                    waiting += [x for x in tied if x not in waiting]
    return found
