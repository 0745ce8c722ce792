"""Find where a quantized ONNX model has each tensor's values after quantization."""

from collections.abc import Collection

from calispan.tasks.backends.onnx.describe import wiring
from calispan.tasks.core.model import FloatView, Model


def float_view(model: Model, content: bytes, names: Collection[str]) -> FloatView:
    nodes = wiring(content, model.label).nodes
    quantized, dequantized = (
        {node.inputs[0]: node.outputs[0] for node in nodes if node.op_type == op_type}
        for op_type in ("QuantizeLinear", "DequantizeLinear")
    )
    columns = {tensor.name: column for column, tensor in enumerate(model.tensors)}
    places = {name: dequantized.get(quantized.get(name, ""), name) for name in names}
    return FloatView(model, content, {n: columns[p] for n, p in places.items() if p in columns})
