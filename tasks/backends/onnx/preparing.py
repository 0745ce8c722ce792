"""Put a float ONNX model into a form that ONNX Runtime's quantizer gets right."""

import onnx

from calispan.tasks.backends.onnx.describe import parse
from calispan.tasks.backends.onnx.engine import runtime_errors
from calispan.tasks.core.model import Loaded

# The first operator sets with scales per channel, with float16 scales, and with int16.
_PER_CHANNEL_OPSET, _FLOAT16_OPSET, _INT16_OPSET = 13, 19, 21


def prepare(loaded: Loaded, dtype: str) -> bytes:
    model = loaded.model
    halves = any(tensor.dtype == "float16" for tensor in model.tensors)
    needed = _INT16_OPSET if dtype == "int16" else _FLOAT16_OPSET if halves else _PER_CHANNEL_OPSET
    with runtime_errors():
        proto = parse(loaded.content, model.label)
        onnx.load_external_data_for_model(proto, str(model.path.parent))
        # Converted before recording, since conversion can add tensors that need a range.
        if any(x.domain in ("", "ai.onnx") and x.version < needed for x in proto.opset_import):
            proto = onnx.version_converter.convert_version(proto, needed)
            lowest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
            proto.ir_version = max(proto.ir_version, lowest)
    taken: set[str] = set()
    for position, node in enumerate(proto.graph.node):  # Operators are left in float by name.
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_calispan_{position}"
        taken.add(node.name)
    return bytes(proto.SerializeToString())
