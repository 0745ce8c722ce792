"""Find an ONNX model's inputs, its observable tensors and its obstacles."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from calispan.tasks.backends.onnx.engine import start_session
from calispan.tasks.core.errors import CalispanError, file_errors, listing
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec, Tensor, TensorKey, input_tensor

_FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
}
_QUANTIZING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "ConvInteger", "MatMulInteger")
# Larger constants cannot be shapes or axes, so type inference does without their values.
_SMALL_CONSTANT = 1024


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


def describe(path: Path, content: bytes) -> Model:
    proto = parse(content, str(path))
    graph = proto.graph
    files = _external_files(path, graph)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_input_spec(value) for value in graph.input if value.name not in constants)
    types = _infer_types(proto, path, content)

    tensors = [input_tensor(i, spec) for i, spec in enumerate(inputs) if spec.dtype.kind == "f"]
    activations = len(inputs)
    for position, node in enumerate(graph.node):
        for output, name in enumerate(node.output):
            activations += bool(name)
            element, rank = types.get(name, (0, -1))
            if element in _FLOATS:
                key = TensorKey(0, 0, "op", position, output)
                tensors.append(Tensor(key, name, node.op_type, _FLOATS[element], rank))
    callers = [
        f"op_{i} ({node.op_type})" for i, node in enumerate(graph.node) if any(_subgraphs(node))
    ]
    file_digest = hashlib.sha256(content).hexdigest()
    return Model(
        label=str(path),
        path=path.absolute(),
        format="onnx",
        digest=_digest_with(file_digest, files) if files else file_digest,
        file_digest=file_digest,
        weight_files=files,
        inputs=inputs,
        tensors=tuple(tensors),
        outputs=tuple(value.name for value in graph.output),
        operators=len(graph.node),
        skipped=activations - len(tensors),
        refusal=_refusal(graph, inputs, bool(tensors)),
        caveat=f"the tensors inside {listing(callers, 20)} are not recorded." if callers else "",
    )


def _input_spec(value: Any) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return InputSpec(value.name, np.dtype(object), ())
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in tensor.shape.dim
    )
    return InputSpec(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _infer_types(proto: Any, path: Path, content: bytes) -> dict[str, tuple[int, int]]:
    """Each tensor's element type and rank. This strips the weights from `proto`."""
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
        inferred = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = graph
    types = {}
    for value in (*inferred.value_info, *inferred.output):
        tensor = value.type.tensor_type
        if tensor.elem_type or (not value.type.HasField("tensor_type") and value.type.ByteSize()):
            types[value.name] = (
                tensor.elem_type,
                len(tensor.shape.dim) if tensor.HasField("shape") else -1,
            )

    # onnx knows only its standard operators; ONNX Runtime can type its own as well.
    unknown = {name for node in graph.node for name in node.output if name} - set(types)
    if unknown:
        whole = parse(content, str(path))
        unlisted = unknown - {value.name for value in whole.graph.output}
        whole.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(unlisted)))
        try:
            outputs = start_session(whole, path.absolute().parent, optimise=False).get_outputs()
        except RuntimeError as error:
            raise CalispanError(f"{path}: ONNX Runtime cannot load it: {error}") from error
        names = {f"tensor({TensorProto.DataType.Name(code).lower()})": code for code in _FLOATS}
        types |= {x.name: (names.get(x.type, 0), -1) for x in outputs if x.name in unknown}
    return types


def _subgraphs(node: Any) -> Iterator[Any]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _stored_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for subgraph in _subgraphs(node):
            yield from _stored_tensors(subgraph)


def _external_files(path: Path, graph: Any) -> tuple[Path, ...]:
    entries = (entry for tensor in _stored_tensors(graph) for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    for name in names:
        if (
            Path(name).is_absolute()
            or ".." in Path(name).parts
            or not (path.parent / name).is_file()
        ):
            raise CalispanError(
                f"{path}: its weights file '{name}' is not beside it. Put it there."
            )
    return tuple(path.absolute().parent / name for name in names)


def _digest_with(file_digest: str, files: tuple[Path, ...]) -> str:
    digest = hashlib.sha256(file_digest.encode())
    for path in files:
        with file_errors(path), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _refusal(graph: Any, inputs: tuple[InputSpec, ...], has_floats: bool) -> str:
    for position, node in enumerate(graph.node):
        if node.op_type.startswith(_QUANTIZING):
            return (
                f"its activations are already quantized, starting at op_{position} "
                f"({node.op_type}). Calibrate the float model that it was made from."
            )
    for spec in inputs:
        if spec.dtype.kind not in "biuf":
            return f"input '{spec.name}' is not numbers of a known rank. Export the model so."
    return "" if has_floats else "has no float tensor, so there is nothing to calibrate."
