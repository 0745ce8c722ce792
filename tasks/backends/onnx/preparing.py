"""Make a float ONNX model ready: its weights where we need them, and a recent operator set."""

import os
from collections.abc import Sequence
from pathlib import Path

from onnx.external_data_helper import uses_external_data

from calispan.tasks.backends.onnx.engine import runtime_errors
from calispan.tasks.backends.onnx.external_data import (
    ALIGNMENT,
    external_bytes,
    point_to,
    put_inside,
    stored_tensors,
    take_in,
)
from calispan.tasks.backends.onnx.protos import lay_out, on_opset, parse
from calispan.tasks.backends.onnx.skeleton import own_extent, skeleton
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.support.mapped import LARGE_BYTES

# The first operator sets with scales per channel, with float16 scales, and with int16.
_PER_CHANNEL_OPSET, _FLOAT16_OPSET, INT16_OPSET = 13, 19, 21


def moved(files: ModelFiles, scratch: Path) -> bytes | None:
    model = files.model
    proto, file = skeleton(files.content, model.file_digest, model.label), scratch / "float.data"
    with file.open("wb") as stream:
        for tensor in filter(uses_external_data, stored_tensors(proto)):
            start, length = own_extent(tensor) or (0, 0)
            own = memoryview(files.content)[start : start + length]
            values = own if length else external_bytes(tensor, model.path.parent)
            if len(values) < LARGE_BYTES:  # Shapes and axes must be at hand.
                put_inside(tensor, bytes(values))
            else:
                stream.seek(-stream.tell() % ALIGNMENT, os.SEEK_CUR)
                point_to(tensor, file.name, stream.tell(), stream.write(values))
    return bytes(proto.SerializeToString())


def prepare(files: ModelFiles, scheme: Scheme) -> bytes:
    model = files.model
    halves = any(tensor.dtype == "float16" for tensor in model.tensors)
    wide = scheme.bits == 16
    needed = INT16_OPSET if wide else _FLOAT16_OPSET if halves else _PER_CHANNEL_OPSET
    proto = parse(files.content, model.label)
    if not model.scratch:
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


def with_fixed_shapes(prepared: ModelFiles, shapes: Sequence[tuple[int, ...]]) -> bytes:
    proto, lengths = parse(prepared.content, prepared.model.label), {}
    for value, shape in zip(proto.graph.input, shapes, strict=True):
        for axis, length in zip(value.type.tensor_type.shape.dim, shape, strict=True):
            lengths[axis.dim_param], axis.dim_value = length, length
    for axis in (x for value in proto.graph.output for x in value.type.tensor_type.shape.dim):
        if axis.dim_param and axis.dim_param in lengths:
            axis.dim_value = lengths[axis.dim_param]
    proto.graph.ClearField("value_info")
    return bytes(proto.SerializeToString())
