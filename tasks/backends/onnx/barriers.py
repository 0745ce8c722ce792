"""Keep ONNX Runtime from rewrites that round or slow a model. It does not look past a Sum."""

import onnx_ir as ir

from calispan.tasks.backends.onnx.nodes import Nodes

_TYPED_QUANTIZE_OPSET = 21
_STARTING_A_NORM = {"LayerNormalization", "ReduceMean"}
_PROPAGATED_OVER = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}


def keep_weights(nodes: Nodes, node: ir.Node) -> None:
    """It quantizes a float layer's weights itself, if the layer lies between DQ and Q."""
    value = node.inputs[0]
    maker = value.producer() if value is not None else None
    is_layer = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    if is_layer and maker and maker.op_type == "DequantizeLinear":
        node.replace_input_with(0, nodes.add("Sum", [value], f"{node.outputs[0].name}_input", node))


def keep_norms_apart(model: ir.Model) -> None:
    """It fuses a residual sum and its norm into a kernel that is several times slower than both."""
    for node in model.graph.all_nodes():
        if node.op_type == "Add" and not node.domain:
            readers = {reader.op_type for reader in node.outputs[0].consumers()}
            residual = all(x is not None and x.const_value is None for x in node.inputs)
            is_float = node.outputs[0].dtype == ir.DataType.FLOAT
            if residual and is_float and readers & _STARTING_A_NORM:
                node.op_type = "Sum"


def stop_propagation(nodes: Nodes, model: ir.Model) -> None:
    """It copies a Q and DQ pair across a float operator that only moves values.

    From operator set 21 on, it marks the copy as int8, turns its zero point into uint8, and then
    rejects the model.
    """
    if model.opset_imports.get("", 0) < _TYPED_QUANTIZE_OPSET:
        return
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _PROPAGATED_OVER or not (given := node.inputs[0]):
            continue
        result = node.outputs[0]
        after_pair = _is_signed(given.producer(), "DequantizeLinear")
        before_pair = [_is_signed(x, "QuantizeLinear") for x in result.consumers()]
        if after_pair and not (before_pair and all(before_pair)):
            barrier = nodes.add("Sum", [given], f"{result.name}_input", node)
            node.replace_input_with(0, barrier)
        elif not after_pair and any(before_pair):
            with nodes.replacing(result) as place:
                place.result = nodes.add("Sum", [result], f"{result.name}_output", place.before)


def _is_signed(node: ir.Node | None, op_type: str) -> bool:
    """Whether it is such a node, with an int8 zero point."""
    zero = node.inputs[2] if node and node.op_type == op_type and len(node.inputs) > 2 else None
    return zero is not None and zero.dtype == ir.DataType.INT8
