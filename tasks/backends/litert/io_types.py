"""Give a quantized model, whose inputs and outputs are still floats, the types asked for."""

from typing import Any

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, grid_of, opcode
from calispan.tasks.graph import Graph
from calispan.tasks.schemes.format import Grid
from calispan.tasks.targets.recipe import Recipe


def set_io_types(
    editor: GraphEditor, graph: Graph, recipe: Recipe, entry: int, signatures: Any
) -> dict[str, Grid]:
    """Restore their names too. `signatures` has the names of each float signature's tensors."""
    main, scope, grids = editor.graph, graph.scopes[entry], {}

    formats = {name: x.scheme.activations for name, x in recipe.io.items() if x.scheme.activations}
    wanted = {name: each.dtype for name, each in formats.items()}

    def grid_over(name: str) -> Grid:
        return formats[name].grid(*recipe.ranges[name])

    operators, inputs = editor.take_operators(), {}
    for position, (name, index) in enumerate(zip(scope.inputs, main.inputs, strict=True)):
        if name in wanted:
            grids[name] = grid_over(name)
            main.inputs[position] = editor.twin(index, wanted[name], grids[name])
            editor.operator(Op.DEQUANTIZE, [main.inputs[position]], [index])
        inputs[name] = main.inputs[position]
    main.operators += operators
    sources = _dequantized(editor)
    outputs = dict(inputs)
    for position, (name, index) in enumerate(zip(scope.outputs, main.outputs, strict=True)):
        if name in wanted and name not in outputs:
            inner = grid_of(main.tensors[sources[index]]) if index in sources else None
            grids[name] = _as_type(inner, wanted[name]) or grid_over(name)
            outputs[name] = editor.twin(index, wanted[name], grids[name])
            editor.operator(Op.QUANTIZE, [index], [outputs[name]])
        main.outputs[position] = outputs.setdefault(name, index)
    _skip_float_steps(editor)
    _restore_names(editor, graph, entry, signatures)
    return grids


def _as_type(grid: Grid | None, dtype: str) -> Grid | None:
    """The very same steps in that type, if it has as many."""
    shifts = {("int8", "uint8"): 128, ("uint8", "int8"): -128, (dtype, dtype): 0}
    if not grid or (grid.dtype, dtype) not in shifts:
        return None
    return Grid(dtype, grid.scale, grid.zero_point + shifts[grid.dtype, dtype])


def _dequantized(editor: GraphEditor) -> dict[int, int]:
    """Each float tensor that is only an integer one's copy, with that one."""
    return {
        operator.outputs[0]: operator.inputs[0]
        for operator in editor.graph.operators
        if opcode(editor.tree, operator) == Op.DEQUANTIZE
        and grid_of(editor.graph.tensors[operator.inputs[0]])
    }


def _skip_float_steps(editor: GraphEditor) -> None:
    """Where a tensor is dequantized only to be quantized again, go straight there."""
    main, sources = editor.graph, _dequantized(editor)
    same: dict[int, int] = {}
    for operator in main.operators:
        if opcode(editor.tree, operator) == Op.QUANTIZE and operator.inputs[0] in sources:
            source, target = sources[operator.inputs[0]], operator.outputs[0]
            before, after = (grid_of(main.tensors[index]) for index in (source, target))
            if before and after:
                operator.inputs = [source]
                # One tensor cannot have the names of two ends.
                ends = (*main.inputs, *(same.get(index, index) for index in main.outputs))
                taken = target in main.outputs and same.get(source, source) in ends
                if _alike(before, after) and not taken:
                    same[target] = same.get(source, source)
    for operator in main.operators:
        operator.inputs = [same.get(index, index) for index in operator.inputs]
    main.outputs = [same.get(index, index) for index in main.outputs]
    editor.drop_unread_operators()
    _bridge_by_int8(editor)


def _bridge_by_int8(editor: GraphEditor) -> None:
    """No kernel goes between uint8 and int16."""
    for operator in editor.take_operators():
        if opcode(editor.tree, operator) == Op.QUANTIZE:
            ends = (editor.graph.tensors[x] for x in (operator.inputs[0], operator.outputs[0]))
            grids = {grid.dtype: grid for grid in map(grid_of, ends) if grid}
            if grids.keys() == {"uint8", "int16"}:
                step = editor.twin(operator.outputs[0], "int8", _as_type(grids["uint8"], "int8"))
                editor.operator(Op.QUANTIZE, operator.inputs, [step])
                operator.inputs = [step]
        editor.graph.operators.append(operator)


def _alike(first: Grid, second: Grid) -> bool:
    """Equal, but for the rounding of a scale."""
    return first[::2] == second[::2] and abs(first.scale / second.scale - 1) < 1e-6


def _restore_names(editor: GraphEditor, graph: Graph, number: int, signatures: Any) -> None:
    main, scope = editor.graph, graph.scopes[number]
    ends = dict(zip(scope.inputs + scope.outputs, main.inputs + main.outputs, strict=True))
    names = {index: name.encode() for name, index in ends.items()}
    for name, index in ends.items():
        shape = graph.type_of(name).shape or ()
        if None in shape:  # The quantizer's own tensors have fixed shapes.
            main.tensors[index].shapeSignature = [-1 if n is None else n for n in shape]
    for index, tensor in enumerate(main.tensors):
        if index in names:
            tensor.name = names[index]
        elif tensor.name in names.values():
            tensor.name += b"_inner"
    for signature, before in zip(editor.tree.signatureDefs or (), signatures, strict=True):
        if signature.subgraphIndex == number:
            entries = [*(signature.inputs or ()), *(signature.outputs or ())]
            for entry, name in zip(entries, before, strict=True):
                entry.tensorIndex = ends.get(name, entry.tensorIndex)
