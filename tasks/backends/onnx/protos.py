"""Parse an ONNX model, and bring it to a later operator set."""

from contextlib import suppress
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from calispan.tasks.backends.onnx.layout import Layout, opset_of
from calispan.tasks.backends.onnx.old_operators import hide_from_converter, restore_hidden
from calispan.tasks.support.errors import CalispanError

_OLDEST_RUNNABLE_OPSET = 7


def parse(content: bytes, label: str) -> Any:
    try:
        proto = onnx.load_from_string(content)
        if not proto.opset_import or not proto.graph.output:
            raise DecodeError("it has no operator set or no output")
    except DecodeError as error:
        raise CalispanError(
            f"{label}: not an ONNX model, or a damaged or cut-off one ({error}). Export it again."
        ) from error
    return proto


def lay_out(proto: Any, label: str) -> Layout:
    try:
        return Layout(proto)
    except (ValueError, KeyError) as error:
        raise CalispanError(f"{label}: a damaged ONNX model ({error}). Export it again.") from error


def runnable(proto: Any) -> Any:
    """Where the converter fails, ONNX Runtime may still have the old operators."""
    if 0 < opset_of(proto) < _OLDEST_RUNNABLE_OPSET:
        with suppress(RuntimeError, onnx.version_converter.ConvertError):
            return on_opset(proto, _OLDEST_RUNNABLE_OPSET)
    return proto


def on_opset(proto: Any, least: int) -> Any:
    if any(x.domain in ("", "ai.onnx") and x.version < least for x in proto.opset_import):
        hide_from_converter(proto, least)
        try:
            converted = onnx.version_converter.convert_version(proto, least)
        finally:
            restore_hidden(proto)
        restore_hidden(converted)
        # The converter rewrites the outputs' axes, and drops the graph's own metadata.
        for name in ("output", "metadata_props"):
            converted.graph.ClearField(name)
            getattr(converted.graph, name).extend(getattr(proto.graph, name))
        proto = converted
    lowest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, lowest)
    return proto
