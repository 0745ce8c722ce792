"""Put a float ONNX model into one file, on an operator set that can hold its quantized form."""

from typing import Any

import onnx

from calispan.tasks.backends.onnx.describe import parse
from calispan.tasks.backends.onnx.engine import runtime_errors
from calispan.tasks.core.model import Loaded

# The first operator sets with scales per channel, with float16 scales, and with int16.
_PER_CHANNEL_OPSET, _FLOAT16_OPSET, INT16_OPSET = 13, 19, 21


def prepare(loaded: Loaded, dtype: str) -> bytes:
    model = loaded.model
    halves = any(tensor.dtype == "float16" for tensor in model.tensors)
    needed = INT16_OPSET if dtype == "int16" else _FLOAT16_OPSET if halves else _PER_CHANNEL_OPSET
    proto = parse(loaded.content, model.label)
    with runtime_errors():
        onnx.load_external_data_for_model(proto, str(model.path.parent))
        # Converted before recording, since conversion can add tensors that need a range.
        proto = on_opset(proto, needed)
    # Old files list their weights as inputs too, and a runtime then takes them for variables.
    constants = {tensor.name for tensor in proto.graph.initializer}
    for position in reversed(range(len(proto.graph.input))):
        if proto.graph.input[position].name in constants:
            del proto.graph.input[position]
    return bytes(proto.SerializeToString())


def on_opset(proto: Any, least: int) -> Any:
    if any(x.domain in ("", "ai.onnx") and x.version < least for x in proto.opset_import):
        converted = onnx.version_converter.convert_version(proto, least)
        # The converter rewrites the outputs' axes, and drops the graph's own metadata.
        for name in ("output", "metadata_props"):
            converted.graph.ClearField(name)
            getattr(converted.graph, name).extend(getattr(proto.graph, name))
        proto = converted
    lowest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, lowest)
    return proto
