"""Bring weights and the layers that use them into one subgraph, where they can be quantized."""

import copy
from collections import Counter
from typing import Any

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, ints, is_constant, opcode
from calispan.tasks.backends.litert.subgraphs import (
    LOOPS,
    called,
    entries,
    is_replayable,
    keep_subgraphs,
    reachable,
)


def inline_composites(tree: Any) -> None:
    """Each gives way to the operators that it stands for."""
    before = reachable(tree, entries(tree))
    for number in before:
        editor = GraphEditor(tree, number)
        for operator in editor.take_operators():
            _append(editor, operator)
    gone = set(before) - set(reachable(tree, entries(tree)))
    if gone:
        keep_subgraphs(tree, [x for x in range(len(tree.subgraphs)) if x not in gone])


def _append(editor: GraphEditor, operator: Any) -> None:
    tree, graph = editor.tree, editor.graph
    if opcode(tree, operator) != Op.STABLEHLO_COMPOSITE or not is_replayable(tree, operator):
        graph.operators.append(operator)
        return
    body = tree.subgraphs[called(operator)[0]]
    made = {index for each in body.operators for index in each.outputs}
    if len(made.intersection(body.outputs)) < len(body.outputs):  # An output would need a copy.
        graph.operators.append(operator)
        return
    ends = zip(body.inputs + body.outputs, operator.inputs + operator.outputs, strict=True)
    places = {-1: -1, **dict(ends)}
    for index, tensor in enumerate(body.tensors):
        if index not in places:
            places[index] = len(graph.tensors)
            graph.tensors.append(copy.deepcopy(tensor))
    for inner in map(copy.deepcopy, body.operators):
        for side in ("inputs", "outputs", "intermediates"):
            if getattr(inner, side) is not None:
                setattr(inner, side, [places[index] for index in ints(getattr(inner, side))])
        _append(editor, inner)


def push_constants(tree: Any) -> None:
    """A float constant that is handed to a branch, or carried round a loop, becomes its own."""
    graphs = [tree.subgraphs[number] for number in reachable(tree, entries(tree))]
    callers = Counter(x for graph in graphs for each in graph.operators for x in called(each))
    callers.update(entries(tree))
    for graph in graphs:
        for operator in graph.operators:
            if is_replayable(tree, operator) and all(callers[x] == 1 for x in called(operator)):
                for position in reversed(range(len(operator.inputs))):
                    _push(tree, graph, operator, position)


def _push(tree: Any, graph: Any, operator: Any, position: int) -> None:
    source = operator.inputs[position]
    constant, bodies = graph.tensors[source], [tree.subgraphs[x] for x in called(operator)]
    if constant.type != Type.FLOAT32 or not is_constant(tree, constant):
        return
    place = position - (len(operator.inputs) - len(bodies[0].inputs))
    if opcode(tree, operator) in LOOPS:
        body, result = bodies[1], operator.outputs[place]
        if body.outputs[place] != body.inputs[place] or result in graph.outputs:
            return
        del body.outputs[place], operator.outputs[place]
        for reader in graph.operators:
            reader.inputs = [source if index == result else index for index in reader.inputs]
    del operator.inputs[position]
    for body in bodies:
        tensor = body.tensors[body.inputs.pop(place)]
        tensor.buffer, tensor.shape, tensor.shapeSignature = constant.buffer, constant.shape, None
