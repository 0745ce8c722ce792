"""Insert the nodes that reduce each tensor inside an ONNX graph."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from calispan.tasks.backends.onnx.skeleton import own_extent
from calispan.tasks.backends.reductions import RELU, ReductionPlan, Step, is_tame

PACKED = "calispan/"
"""The output that holds the results, and the start of every name that is added."""
_REARRANGING = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
_STAYING_TAME = {
    *("Conv", "ConvTranspose", "MatMul", "Add", "Sub", "Mul", "Sum", "Neg", "Abs", "Relu", "Clip"),
    *("PRelu", "Erf", "Sigmoid", "Tanh", "Softmax", "MaxPool", "GlobalAveragePool", "ReduceMean"),
    "Concat",
}
_WITH_A_NUMBER = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def insert_reductions(
    proto: Any,
    content: bytes,
    tensors: Sequence[tuple[str, str]],
    suspects: Collection[str],
    flattened: Collection[str],
) -> tuple[ReductionPlan, dict[str, str]]:
    """`tensors` are names with types. Also gives a flat float32 copy of each of `flattened`.

    Exposing that one leaves the model's own tensors with the same kernels, and so the same bits.
    """
    graph, dtypes = proto.graph, dict(tensors)
    plan = ReductionPlan(_steps(graph, content, dtypes), [name for name, _ in tensors], suspects)
    if not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", 13))
    reduced, guarded = set(plan.reduced), set(plan.guarded)
    wanted = reduced | {plan.twins.get(name, name) for name in flattened}
    flat: dict[Hashable, str] = {}
    shape = helper.make_tensor("", TensorProto.INT64, [1], [-1])
    nodes = [helper.make_node("Constant", [], [f"{PACKED}shape"], value=shape)]

    def probe(name: str) -> None:
        source, flat[name] = name, f"{PACKED}{len(flat)}"
        if dtypes[name] != "float32":
            source = f"{flat[name]}/Cast"
            nodes.append(helper.make_node("Cast", [name], [source], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Reshape", [source, f"{PACKED}shape"], [flat[name]]))
        ops = ["ReduceMin", "ReduceMax"] * (name in reduced) + ["ReduceSum"] * (name in guarded)
        nodes.extend(helper.make_node(op, [flat[name]], [f"{flat[name]}/{op}"]) for op in ops)

    for value in graph.input:
        if value.name in wanted:
            probe(value.name)
    for node in graph.node:
        nodes.append(node)
        for name in filter(wanted.__contains__, node.output):
            probe(name)
    rows = {"ReduceMin": plan.reduced, "ReduceMax": plan.reduced, "ReduceSum": plan.guarded}
    scalars = [f"{flat[name]}/{op}" for op, names in rows.items() for name in names]
    nodes.append(helper.make_node("Concat", scalars, [PACKED], axis=0))
    del graph.node[:]
    graph.node.extend(nodes)
    return plan, {name: flat[plan.twins.get(name, name)] for name in flattened}


def _steps(graph: Any, content: bytes, dtypes: Mapping[str, str]) -> dict[Hashable, Step]:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    steps: dict[Hashable, Step] = {x.name: Step() for x in graph.input if x.name in dtypes}
    for node in graph.node:
        standard = node.domain in ("", "ai.onnx")
        if standard and node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        for position, name in enumerate(node.output):
            if name in dtypes:
                plain = standard and not position
                steps[name] = _step(node, stored, content, dtypes) if plain else Step()
    return steps


def _step(node: Any, stored: Mapping[str, Any], content: bytes, dtypes: Mapping[str, str]) -> Step:
    op, names = node.op_type, list(filter(None, node.input))
    if node.output[0] in stored:
        return Step(steady=not stored[node.output[0]].external_data)
    if op in _REARRANGING:
        return Step((names[0],), moves=True)
    if op not in (*_STAYING_TAME, "Div", "Pow") or dtypes[node.output[0]] != "float32":
        return Step()
    inputs = tuple(name for name in names if name not in stored)
    weights = [_values(stored[name], content) for name in names if name in stored]
    if not inputs or not all(each is not None and is_tame(each) for each in weights):
        return Step()
    only = weights[0] if len(weights) == len(inputs) == 1 else None
    number = only.item() if only is not None and only.size == 1 else None
    if op == "Relu":
        return Step(inputs, True, monotonic=RELU)
    if op == "Concat" and not weights:
        return Step(inputs, True, joins=True)
    if number and op in _WITH_A_NUMBER and (names[0] == inputs[0] or op in ("Add", "Mul")):
        return Step(inputs, True, monotonic=(_WITH_A_NUMBER[op], number))
    return Step(
        inputs, op in _STAYING_TAME or (op == "Pow" and number == 2 and names[0] == inputs[0])
    )


def _values(tensor: Any, content: bytes) -> NDArray[Any] | None:
    """None for those in other files, which are not worth reading twice."""
    if extent := own_extent(tensor):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(content, dtype, extent[1] // dtype.itemsize, extent[0])
    return None if tensor.external_data else numpy_helper.to_array(tensor)
