"""The file that ONNX Runtime's `quantize_static(calibration_cache_path=...)` loads."""

import numpy as np
from numpy.typing import NDArray
from onnxruntime.quantization import calibrate, registry

from calispan.tasks.core.ranges import Ranges, by_name, check_usable, unusable
from calispan.tasks.graph import Graph
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import warn


def encode(ranges: Ranges) -> bytes:
    data = {}
    for tensor, low, high in by_name(ranges):
        # With any other type than the tensor's own, the quantized model does not load.
        limit = min(np.finfo(tensor.dtype).max, np.finfo(np.float32).max)
        ends = np.clip([low, high], -limit, limit)
        if tensor.dtype != "float64":
            data[tensor.name] = tuple(np.array([end], tensor.dtype) for end in ends)
    # Labelled MinMax whatever chose the ranges, since that is what quantize_static asks for.
    tensors = calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, data)
    with Scratch() as scratch:
        calibrate.save_tensors_data(tensors, (scratch.folder / "cache"))
        return (scratch.folder / "cache").read_bytes()


def check_enough(ranges: Ranges, graph: Graph | None) -> None:
    """Only tensors that touch an operator which ONNX Runtime quantizes must have a range."""
    needed: NDArray[np.bool_] | bool = True
    if graph:
        quantized = {*registry.QLinearOpsRegistry, *registry.QDQRegistry}
        names = {
            x for op in graph.operators if op.op_type in quantized for x in op.inputs + op.outputs
        }
        needed = np.array([graph.name_of(tensor) in names for tensor in ranges.tensors])
    check_usable(ranges, needed, "ONNX Runtime's quantizer")
    if lacking := unusable(ranges):
        warn(f"No range is written for {lacking}.")
