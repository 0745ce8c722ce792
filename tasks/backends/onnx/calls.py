"""Run the subgraphs of If, Loop, Scan and SequenceMap as models of their own."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from calispan.tasks.backends.onnx.layout import Body, defined, graph_attributes, nested

Run = Callable[[int, Sequence[Any]], list[Any]]
"""Runs a node's first or second subgraph on the inputs that it declares."""


class Call(NamedTuple):
    node: Any
    bodies: list[int]
    captured: list[list[str]]
    """For each body, the outer tensors that it reads."""


def calls_in(host: Body, bodies: Sequence[Body]) -> list[Call]:
    inner = [x for x in bodies if x.graph is not None and x.parent and x.parent.host is host]
    found = []
    for node in host.graph.node if inner else ():
        graphs = [attribute.g for attribute in graph_attributes(node)]
        if own := [body for body in inner if any(body.graph is graph for graph in graphs)]:
            found.append(Call(node, [x.number for x in own], [captured(x)[0] for x in own]))
    return found


def captured(body: Body) -> tuple[list[str], list[Any], list[Any]]:
    """What it reads from the graphs around it: tensors by name, initializers and Constant nodes."""
    graphs = list(nested(body.graph))
    read = {name for graph in graphs for node in graph.node for name in node.input if name}
    read.update(value.name for graph in graphs for value in graph.output)
    read.difference_update(*map(defined, graphs))
    stored, nodes, outer = [], [], body.parent
    while outer:
        if outer.graph is not None:
            stored += [tensor for tensor in outer.graph.initializer if tensor.name in read]
            nodes += [
                x for x in outer.graph.node if x.op_type == "Constant" and x.output[0] in read
            ]
        outer = outer.parent
    return sorted(read - {x.name for x in stored} - {x.output[0] for x in nodes}), stored, nodes


def inputs_of(body: Body) -> list[str]:
    """Those that it declares, and then those that it captures."""
    declared = [site.value for site in body.sites if site.place.kind == "input"]
    return [*declared, *(captured(body)[0] if body.parent else ())]


def standalone(proto: Any, body: Body, types: Mapping[str, Any]) -> Any:
    """A model that takes `inputs_of(body)`, which have these types."""
    if not body.parent:
        return proto
    _, stored, constants = captured(body)
    graph = helper.make_graph(
        [*constants, *body.graph.node],
        "body",
        [helper.make_value_info(name, types[name]) for name in inputs_of(body)],
        [
            helper.make_empty_tensor_value_info(name)
            for name in {x.name: 0 for x in body.graph.output}
        ],
        [*body.graph.initializer, *stored],
        sparse_initializer=body.graph.sparse_initializer,
    )
    # Before IR version 4, every initializer had to be an input too.
    version = max(4, proto.ir_version)
    return helper.make_model(graph, opset_imports=proto.opset_import, ir_version=version)


def type_for(value: Any, declared: Any, shape: Sequence[int | None] | None) -> Any:
    if isinstance(value, np.ndarray) and not (declared and declared.HasField("optional_type")):
        return _tensor_type(value, shape)
    if declared:
        return declared
    return helper.make_sequence_type_proto(
        _tensor_type(value[0] if value else np.zeros(0, "f"), None)
    )


def _tensor_type(value: Any, shape: Sequence[int | None] | None) -> Any:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def replay_call(node: Any, inputs: list[Any], run: Run) -> None:
    """`inputs` has None for one that is left out."""
    if node.op_type == "If":
        run(0 if inputs[0].item() else 1, [])
    elif node.op_type == "Loop":
        _loop(node, inputs, run)
    elif node.op_type == "Scan":
        _scan(node, inputs, run)
    else:
        for turn in range(len(inputs[0])):
            run(0, [each[turn] if isinstance(each, list) else each for each in inputs])


def _loop(node: Any, inputs: list[Any], run: Run) -> None:
    most, going, *carried = inputs + [None] * (2 - len(inputs))
    body = graph_attributes(node)[0].g
    # As ONNX Runtime does, give these two the rank that the body declares.
    shapes = [(1,) * len(value.type.tensor_type.shape.dim) for value in body.input[:2]]
    going = np.array(True) if going is None else going
    for turn in count() if most is None else range(most.item()):
        if not going.item():
            break
        results = run(0, [np.full(shapes[0], turn, np.int64), going.reshape(shapes[1]), *carried])
        going, *carried = results[: 1 + len(carried)]


def _scan(node: Any, inputs: list[Any], run: Run) -> None:
    settings = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    kept = len(inputs) - settings["num_scan_inputs"]
    state, zeros = inputs[:kept], [0] * (len(inputs) - kept)
    axes, backwards = (settings.get(f"scan_input_{x}", zeros) for x in ("axes", "directions"))
    scanned = [
        np.moveaxis(values, axis, 0)[:: -1 if back else 1]
        for values, axis, back in zip(inputs[kept:], axes, backwards, strict=True)
    ]
    for slices in zip(*scanned, strict=True):
        state = run(0, [*state, *map(np.array, slices)])[:kept]
