"""Quantize .onnx models with ONNX Runtime."""

import tempfile
from pathlib import Path
from typing import Any

from onnxruntime import quantization

from calispan.tasks.backends.onnx import calibration_cache
from calispan.tasks.backends.onnx.describe import parse
from calispan.tasks.core.model import Loaded
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges


def settings(prepared: Loaded, precision: Precision) -> dict[str, Any]:
    in_float, wide = precision.in_float, precision.dtype == "int16"
    nodes = parse(prepared.content, prepared.model.label).graph.node if in_float else ()
    return {
        "per_channel": True,
        "reduce_range": precision.weight_bits == 7,
        "activation_type": quantization.QuantType.QInt16 if wide else quantization.QuantType.QInt8,
        "nodes_to_exclude": [n.name for n in nodes if any(x in in_float for x in n.output)],
        "extra_options": {"ActivationSymmetric": wide},
    }


def quantize(prepared: Loaded, ranges: Ranges, precision: Precision) -> bytes:
    with tempfile.TemporaryDirectory(prefix="calispan-") as folder:
        given, cache, made = (Path(folder, name) for name in ("in.onnx", "cache.json", "out.onnx"))
        given.write_bytes(prepared.content)
        cache.write_bytes(calibration_cache.encode(ranges))
        quantization.quantize_static(
            given, made, None, calibration_cache_path=cache, **settings(prepared, precision)
        )
        return made.read_bytes()
