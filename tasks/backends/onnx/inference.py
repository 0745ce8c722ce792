"""Work out the type of every tensor of an ONNX model."""

import math
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from calispan.tasks.backends.onnx.calls import inputs_of, standalone
from calispan.tasks.backends.onnx.engine import start_session
from calispan.tasks.backends.onnx.layout import Layout, nested
from calispan.tasks.backends.onnx.protos import lay_out, parse, runnable
from calispan.tasks.support.errors import CalispanError

FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
}
_CODES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
# Larger constants cannot be shapes or axes, so inference does without their values.
_SMALL_CONSTANT = 1024


def infer_types(proto: Any, layout: Layout, path: Path, content: bytes) -> dict[str, Any]:
    """By name in the model as laid out. This strips the weights from `proto`."""
    graph = proto.graph
    declared = {value.name for value in graph.input}
    for position in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[position]
        if math.prod(tensor.dims) > _SMALL_CONSTANT or tensor.external_data:
            if tensor.name not in declared:
                graph.input.append(
                    helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[position]
    try:
        inferred = onnx.shape_inference.infer_shapes(runnable(proto)).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = graph
    types = declared_types(inferred)
    if set(layout.values().values()) - types.keys():
        _ask_the_runtime(types, path, content)
    return types


def declared_types(main: Any) -> dict[str, Any]:
    values = (x for graph in nested(main) for x in (*graph.value_info, *graph.output, *graph.input))
    return {
        value.name: value.type
        for value in values
        if value.type.tensor_type.elem_type
        or (not value.type.HasField("tensor_type") and value.type.ByteSize())
    }


def _ask_the_runtime(types: dict[str, Any], path: Path, content: bytes) -> None:
    """onnx knows only its standard operators. ONNX Runtime can type its own as well."""
    proto = parse(content, str(path))
    bodies = lay_out(proto, str(path)).bodies
    for host in (body for body in bodies if body.graph is not None):
        unknown = {x.value for body in bodies if body.host is host for x in body.sites} - set(types)
        if not unknown or not types.keys() >= set(inputs_of(host)):
            continue
        model = onnx.ModelProto()
        model.CopyFrom(standalone(proto, host, types))
        unlisted = unknown - {value.name for value in model.graph.output}
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(unlisted)))
        try:
            session = start_session(runnable(model), path.absolute().parent, optimise=False)
        except RuntimeError as error:
            raise CalispanError(f"{path}: ONNX Runtime cannot load it: {error}") from error
        for output in session.get_outputs():
            if output.name in unknown and output.type in _CODES:
                types[output.name] = helper.make_tensor_type_proto(_CODES[output.type], None)
