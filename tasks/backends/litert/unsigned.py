"""Turn an int8 model into one in ONE's uint8 scheme, with the arithmetic of ONE's quantizer."""

from typing import Any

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
from calispan.tasks.core.grid import Grid, grid_for
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.scales import unsigned_grid, unsigned_steps
from calispan.tasks.graph import Graph, Kind, Operator

_FIXED = {
    Op.SOFTMAX: Grid("uint8", 1 / 255, 0),
    Op.LOGISTIC: Grid("uint8", 1 / 256, 0),
    Op.TANH: Grid("uint8", 2 / 256, 128),
}
_MOST_BIAS = 2**30


def make_unsigned(editor: GraphEditor, graph: Graph, recipe: Recipe) -> None:
    """Tensors that shared a grid, as a reshape's must, still do."""
    tensors, better = editor.graph.tensors, {}
    for tensor in tensors:
        grid, name = grid_of(tensor), text(tensor.name)
        ends = recipe.ranges.get(name) or recipe.ranges.get(name.removesuffix("_quantized"))
        if grid and ends and np.isclose(grid.scale, grid_for(*ends, "int8").scale, 1e-5, 0):
            better[grid] = unsigned_grid(*ends)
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
    for stored in editor.graph.operators:
        operator = (
            graph.makers.get(text(tensors[stored.outputs[0]].name)) if stored.outputs else None
        )
        if operator and operator.kind in (Kind.CONVOLUTION, Kind.PRODUCT):
            _unsigned_layer(editor, stored, graph, operator)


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


def _unsigned_layer(editor: GraphEditor, stored: Any, graph: Graph, operator: Operator) -> None:
    """Its weights get one scale and one zero point."""
    layer = graph.layer(operator)
    source = layer and grid_of(editor.graph.tensors[stored.inputs[layer.data]])
    weights = graph.constants.get(operator.inputs[layer.weights]) if layer else None
    if not layer or not source or weights is None:
        return
    grid = unsigned_grid(weights.min(), weights.max())
    stored.inputs[layer.weights] = editor.constant(unsigned_steps(weights, grid), np.uint8)
    editor.set_scales(stored.inputs[layer.weights], [grid.scale], grid.zero_point)
    if layer.bias is not None and (bias := graph.constants.get(graph.bias(operator))) is not None:
        unit = np.float32(grid.scale * source.scale)
        steps = np.clip(np.rint(bias / unit.astype(float)), -_MOST_BIAS, _MOST_BIAS)
        stored.inputs[layer.bias] = editor.constant(steps, np.int32)
        editor.set_scales(stored.inputs[layer.bias], [unit])
