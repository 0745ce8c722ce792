"""Layers that have integer weights, but take and give floats."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.rewriting import Rewriting
from calispan.tasks.schemes.format import QuantizedWeight, along


def stored_as_integers(
    nodes: Nodes, node: ir.Node, position: int, name: str, weights: QuantizedWeight
) -> None:
    """The runtime works a Cast and a Mul out once. A DequantizeLinear would run every time."""
    scales, rank = weights.scales, len(weights.integers.shape)
    steps, kind = (
        nodes.shared(f"{name}_q", weights.integers),
        ir.DataType.from_numpy(scales.dtype),
    )
    floats = nodes.add("Cast", [steps], f"{name}_steps", node, to=int(kind))
    units = nodes.constant(f"{name}_scale", along(scales, weights.axis, rank))
    node.replace_input_with(position, nodes.add("Mul", [floats, units], f"{name}_dq", node))


def rounded_as_it_runs(nodes: Nodes, node: ir.Node) -> list[ir.Value]:
    """The node's first input as uint8, with its scale and its zero point."""
    new = Rewriting(nodes, node)
    return new.outputs(new.op("DynamicQuantizeLinear", node.inputs[0], name="input"), 3)


def as_dynamic_product(
    nodes: Nodes,
    node: ir.Node,
    rounded: list[ir.Value],
    weights: QuantizedWeight,
    bias: NDArray[Any] | ir.Value | None,
) -> None:
    """In the very form that ONNX Runtime fuses into one kernel."""
    new, (steps, scale, zero) = Rewriting(nodes, node), rounded
    matrix = weights.integers if weights.axis else np.asarray(weights.integers).T
    stored = nodes.shared(f"{node.outputs[0].name}/weights", matrix)
    zeros = nodes.shared("zeros", np.zeros(weights.scales.shape, np.int8))
    result = new.op("MatMulInteger", steps, stored, zero, zeros)
    result = new.op("Cast", result, to=int(ir.DataType.FLOAT))
    result = new.op("Mul", result, new.op("Mul", scale, weights.scales, name="scales"))
    new.finish(result if bias is None else new.op("Add", result, bias))
