"""Put a float ONNX model into one file, on an operator set that can hold its quantized form."""

from calispan.tasks.backends.onnx.engine import runtime_errors
from calispan.tasks.backends.onnx.external_data import take_in
from calispan.tasks.backends.onnx.protos import lay_out, on_opset, parse
from calispan.tasks.models.model import Loaded

# The first operator sets with scales per channel, with float16 scales, and with int16.
_PER_CHANNEL_OPSET, _FLOAT16_OPSET, INT16_OPSET = 13, 19, 21


def prepare(loaded: Loaded, dtype: str) -> bytes:
    model = loaded.model
    halves = any(tensor.dtype == "float16" for tensor in model.tensors)
    needed = INT16_OPSET if dtype == "int16" else _FLOAT16_OPSET if halves else _PER_CHANNEL_OPSET
    proto = parse(loaded.content, model.label)
    take_in(proto, model.path.parent)
    lay_out(proto, model.label)
    with runtime_errors():
        # Converted before recording, since conversion can add tensors that need a range.
        proto = on_opset(proto, needed)
    # Old files list their weights as inputs too, and a runtime then takes them for variables.
    constants = {tensor.name for tensor in proto.graph.initializer}
    for position in reversed(range(len(proto.graph.input))):
        if proto.graph.input[position].name in constants:
            del proto.graph.input[position]
    return bytes(proto.SerializeToString())
