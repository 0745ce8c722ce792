"""Expose an evenly spread share of a large tensor, so that all of them fit in memory at once."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from calispan.tasks.backends.onnx.layout import opset_of

# A tensor of fewer values stays whole. The stride is prime to 6, so that it meets every channel.
_WHOLE_BELOW, _PRIME_TO = 100_000, 6
_STRIDED_SLICE_OPSET = 10


def thinned(values: NDArray[Any]) -> NDArray[Any]:
    return np.ravel(values)[:: values.size // _WHOLE_BELOW * _PRIME_TO + 1]


def insert_thinning(proto: Any, names: Collection[str]) -> dict[str, str]:
    """The same inside the graph, right after each tensor is made. Gives the copies' names."""
    if opset_of(proto) < _STRIDED_SLICE_OPSET:
        return {}
    numbers = {"all": -1, "start": 0, "one": 1, "whole": _WHOLE_BELOW, "prime": _PRIME_TO}
    nodes, copies = [], {}
    for name, number in numbers.items():
        value = helper.make_tensor("", TensorProto.INT64, [1], [number])
        nodes.append(helper.make_node("Constant", [], [f"calispan/{name}"], value=value))

    def add(op_type: str, *inputs: str) -> str:
        given = [f"calispan/{x}" if x in numbers and i else x for i, x in enumerate(inputs)]
        nodes.append(helper.make_node(op_type, given, [f"calispan/thin{len(nodes)}"]))
        return str(nodes[-1].output[0])

    for node in proto.graph.node:
        nodes.append(node)
        for name in filter(names.__contains__, node.output):
            size = add("Shape", flat := add("Reshape", name, "all"))
            stride = add("Add", add("Mul", add("Div", size, "whole"), "prime"), "one")
            copies[name] = add("Slice", flat, "start", size, "start", stride)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return copies
