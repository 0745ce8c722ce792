"""Quantize .onnx models with ONNX Runtime."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from calispan.tasks.backends.onnx import calibration_cache as onnxruntime_cache
from calispan.tasks.backends.onnx.engine import runtime_errors
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.model import Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges

# The first operator sets with scales per channel, with float16 scales, and with int16.
_PER_CHANNEL_OPSET, _FLOAT16_OPSET, _INT16_OPSET = 13, 19, 21


def weight_bits(dtype: str) -> tuple[int, ...]:
    """Without VNNI, an x86 kernel adds two products in 16 bits, which 8-bit weights overflow."""
    return (7, 8) if dtype == "int8" else (8, 7)


def prepare(model: Model, dtype: str) -> bytes:
    size = sum(path.stat().st_size for path in (model.path, *model.weight_files))
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise CalispanError(
            f"{model.label}: larger than the 2 GB that quantize takes. "
            "Hand its ranges over with `calispan ranges --to onnxruntime`."
        )
    halves = any(tensor.dtype == "float16" for tensor in model.tensors)
    needed = _INT16_OPSET if dtype == "int16" else _FLOAT16_OPSET if halves else _PER_CHANNEL_OPSET
    with runtime_errors():
        proto = onnx.load(model.path)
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


def settings(model: Model, precision: Precision) -> dict[str, Any]:
    in_float = precision.in_float
    nodes = onnx.load(model.path).graph.node if in_float else ()
    wide = precision.dtype == "int16"
    return {
        "per_channel": True,
        "reduce_range": precision.weight_bits == 7,
        "activation_type": quantization.QuantType.QInt16 if wide else quantization.QuantType.QInt8,
        "nodes_to_exclude": [n.name for n in nodes if any(x in in_float for x in n.output)],
        "extra_options": {"ActivationSymmetric": wide},
    }


def quantize(model: Model, ranges: Ranges, precision: Precision, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        # It writes a scratch file named after the model, so each task needs its own name for it.
        own, cache = Path(folder, "model.onnx"), Path(folder, "cache.json")
        shutil.copy(model.path, own)
        cache.write_bytes(onnxruntime_cache.encode(ranges))
        quantization.quantize_static(
            own, path, None, calibration_cache_path=cache, **settings(model, precision)
        )
