"""The file that ONNX Runtime's `quantize_static(calibration_cache_path=...)` loads."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import read_content
from calispan.tasks.core.errors import require
from calispan.tasks.core.model import Model
from calispan.tasks.core.ranges import Ranges


def encode(ranges: Ranges) -> bytes:
    calibrate = require("onnxruntime.quantization.calibrate", "onnx")
    data = {}
    for column in np.flatnonzero(ranges.usable):
        tensor = ranges.tensors[column]
        # With any other type than the tensor's own, the quantized model does not load.
        limit = min(np.finfo(tensor.dtype).max, np.finfo(np.float32).max)
        ends = np.clip([ranges.minima[column], ranges.maxima[column]], -limit, limit)
        if tensor.dtype != "float64":
            data[tensor.name] = tuple(np.array([end], tensor.dtype) for end in ends)
    # Labelled MinMax whatever chose the ranges, since that is what quantize_static asks for.
    tensors = calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, data)
    with tempfile.TemporaryDirectory() as folder:
        calibrate.save_tensors_data(tensors, Path(folder, "cache"))
        return Path(folder, "cache").read_bytes()


def needed(ranges: Ranges, model: Model) -> NDArray[np.bool_]:
    """Which tensors touch an operator that ONNX Runtime quantizes by default."""
    from calispan.tasks.backends.onnx.describe import parse

    registry = require("onnxruntime.quantization.registry", "onnx")
    quantized = {*registry.QLinearOpsRegistry, *registry.QDQRegistry}
    nodes = parse(read_content(model), model.label).graph.node
    names = {name for n in nodes if n.op_type in quantized for name in (*n.input, *n.output)}
    return np.array([tensor.name in names for tensor in ranges.tensors])
