"""Forms of QDQ that ONNX Runtime turns into integer kernels, with fixed shapes or dynamic ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.schemes.format import Format, QuantizedWeight
from calispan.tasks.schemes.scheme import WEIGHTS_8

RUNTIME_DOMAIN = "com.microsoft"
_LSTM_INPUTS = 8


def as_gemm(nodes: Nodes, node: ir.Node, rows: ir.Value, outputs: int) -> ir.Node:
    """Replace a MatMul by a Gemm on `rows`, and give the result its shape back.

    With fixed shapes, the runtime fuses a MatMul and the Add after it into a float Gemm before it
    looks for integer kernels. The weights would then be dequantized on every run.
    """
    (data, weights), (result,) = node.inputs, node.outputs
    assert data and weights
    name = result.name or ""

    def numbers(*values: int) -> ir.Value:
        return nodes.constant(f"{name}/numbers", np.array(values, np.int64))

    with nodes.replacing(result, "replaced") as place:
        product = nodes.add("Gemm", [rows, weights], f"{name}/rows", place.before)
        shape = nodes.add("Shape", [data], f"{name}/input_shape", place.before)
        shape = nodes.add(
            "Slice", [shape, numbers(0), numbers(-1)], f"{name}/leading", place.before
        )
        shape = nodes.add(
            "Concat", [shape, numbers(outputs)], f"{name}/shape", place.before, axis=0
        )
        place.result = nodes.shaped(product, shape, data, f"{name}/shaped", place.before)
    gemm = product.producer()
    assert gemm
    return gemm


def gather_integers(
    nodes: Nodes,
    node: ir.Node,
    name: str,
    table: NDArray[Any],
    axis: int,
    given: QuantizedWeight | None,
) -> None:
    """An int8 table with a scale for each row. Only the rows that are gathered are scaled."""
    found = given or WEIGHTS_8.round_weights(table, axis)
    steps, scales = nodes.shared(f"{name}_quantized", found.integers), found.scales
    shape = [-1 if i == axis % table.ndim else 1 for i in range(table.ndim)]
    indices, (result,) = node.inputs[1], node.outputs
    assert indices
    with nodes.replacing(result, "replaced") as place:
        stored = (steps, nodes.constant(f"{name}_scale", scales.reshape(shape)))
        rows, units = (
            nodes.add("Gather", [x, indices], f"{x.name}/rows", place.before, axis=axis)
            for x in stored
        )
        one = nodes.constant(f"{name}_unit", np.ones((), table.dtype))
        rows = nodes.add("DequantizeLinear", [rows, one], f"{name}/steps", place.before)
        place.result = nodes.add("Mul", [rows, units], f"{name}/scaled", place.before)


def as_dynamic_lstm(
    nodes: Nodes, node: ir.Node, weights: Sequence[NDArray[Any]], stored_as: Format
) -> None:
    """The runtime's one integer LSTM. It takes and gives floats, and rounds them at each step."""
    parameters = []
    for position, matrix in enumerate(weights, 1):
        found = stored_as.round_weights(matrix.reshape(-1, matrix.shape[-1]), 0)
        steps, scales = np.reshape(found.integers, matrix.shape).swapaxes(1, 2), found.scales
        name = f"{node.name or 'lstm'}/weights_{position}"
        stored, *own = nodes.stored_weights(name, steps, scales.reshape(matrix.shape[:2]))
        node.replace_input_with(position, stored)
        parameters += own
    node.resize_inputs(_LSTM_INPUTS + len(parameters))
    for position, value in enumerate(parameters, _LSTM_INPUTS):
        node.replace_input_with(position, value)
    node.attributes.pop("layout", None)
    node.domain, node.op_type = RUNTIME_DOMAIN, "DynamicQuantizeLSTM"
