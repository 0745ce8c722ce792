"""Turn an int8 model into one in ONE's uint8 scheme, with the arithmetic of ONE's quantizer."""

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

_FIXED = {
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
    fixed = _fixed_grids(editor)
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


def _fixed_grids(editor: GraphEditor) -> dict[int, Grid]:
    """By tensor, since a softmax and a logistic share their grid in int8, but not in uint8."""
    graph, found = editor.graph, {}
    for code, grid in _FIXED.items():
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
                    and opcode(editor.tree, operator) not in _FIXED
                ):
                    waiting += [x for x in tied if x not in waiting]
    return found
