"""Find an ONNX model's inputs, its observable tensors and its obstacles."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from calispan.tasks.backends.onnx.defaults import optional_inputs
from calispan.tasks.backends.onnx.external_data import locations
from calispan.tasks.backends.onnx.inference import FLOATS, infer_types
from calispan.tasks.backends.onnx.layout import nested
from calispan.tasks.backends.onnx.protos import lay_out
from calispan.tasks.backends.onnx.skeleton import OWN_FILE, skeleton
from calispan.tasks.graph.tensors import InputSpec, Tensor
from calispan.tasks.models.model import Model, Pixels, Subgraph
from calispan.tasks.models.weight_files import weight_files
from calispan.tasks.support.errors import listing

_QUANTIZING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "ConvInteger", "MatMulInteger")
_PIXEL_RANGES = {
    "nominalrange_0_255": ((0.0,), (1.0,)),
    "normalized_0_1": ((0.0,), (255.0,)),
    "normalized_1_1": ((127.5,), (127.5,)),
}


def describe(path: Path, content: bytes) -> Model:
    file_digest = hashlib.sha256(content).hexdigest()
    proto = skeleton(content, file_digest, str(path))
    graph, operators = proto.graph, len(proto.graph.node)
    files = weight_files(
        path, (entry.value for entry in locations(proto) if entry.value != OWN_FILE)
    )
    constants = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_input_spec(value) for value in graph.input if value.name not in constants)
    optional = tuple(map(_input_spec, optional_inputs(proto)))
    layout = lay_out(proto, str(path))
    quantized, types = _quantized(graph), infer_types(proto, layout, path, content)
    inputs = _with_head_sizes(inputs, graph, types)
    tensors = []
    for body in layout.bodies:
        for place, op_type, name, value in body.sites:
            found = types[value].tensor_type if value in types else None
            if found and found.elem_type in FLOATS:
                key = place._replace(subgraph=body.number)
                rank = len(found.shape.dim) if found.HasField("shape") else -1
                tensors.append(Tensor(key, name, op_type, FLOATS[found.elem_type], rank))
    subgraphs = tuple(
        Subgraph(body.number, body.role, frozenset({0}), body.host.number) for body in layout.bodies
    )
    closed = listing(layout.closed, 20)
    return Model(
        label=str(path),
        path=path.absolute(),
        format="onnx",
        digest=file_digest,
        file_digest=file_digest,
        weight_files=files,
        inputs=inputs,
        tensors=tuple(tensors),
        outputs=tuple(value.name for value in graph.output),
        operators=operators,
        skipped=sum(len(body.sites) for body in layout.bodies) - len(tensors),
        refusal=quantized or _refusal(inputs, bool(tensors)),
        caveat=closed and f"the tensors inside {closed} are not recorded.",
        subgraphs=subgraphs if len(subgraphs) > 1 else (),
        pixels=_pixels(proto),
        optional_inputs=optional,
    )


def _with_head_sizes(
    inputs: tuple[InputSpec, ...], graph: Any, types: Mapping[str, Any]
) -> tuple[InputSpec, ...]:
    """onnxruntime-genai's builder leaves a cache's last axis open, but its attention fixes that."""
    sizes: dict[str, int] = {}
    for node in graph.node:
        if node.op_type == "GroupQueryAttention" and node.input[0] in types:
            counts = {attribute.name: attribute.i for attribute in node.attribute}
            heads = counts["num_heads"] + (0 if node.input[1] else 2 * counts["kv_num_heads"])
            for axis in types[node.input[0]].tensor_type.shape.dim[-1:]:
                sizes |= dict.fromkeys(node.input[3:5], axis.dim_value // heads)
    return tuple(
        replace(x, shape=(*x.shape[:-1], sizes[x.name]))
        if sizes.get(x.name) and x.shape[-1:] == (None,)
        else x
        for x in inputs
    )


def _pixels(proto: Any) -> Pixels:
    """From the keys that ONNX defines for images, in which letter case does not count."""
    said = {entry.key.lower(): entry.value.lower() for entry in proto.metadata_props}
    mean, std = _PIXEL_RANGES.get(said.get("image.nominalpixelrange", ""), (None, None))
    order = said.get("image.bitmappixelformat", "")[:3]
    return Pixels(mean, std, order if order in ("rgb", "bgr") else None)


def _input_spec(value: Any) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return InputSpec(value.name, np.dtype(object), ())
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in tensor.shape.dim
    )
    return InputSpec(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _quantized(main: Any) -> str:
    """A pair of Q and DQ on weights leaves the activations floats."""
    fixed = {""}
    for graph in nested(main):
        fixed.update(tensor.name for tensor in graph.initializer)
        for position, node in enumerate(graph.node):
            if fixed.issuperset(node.input):
                fixed.update(node.output)
            elif node.op_type.startswith(_QUANTIZING):
                place = f"op_{position}" if graph is main else node.output[0]
                return (
                    f"its activations are already quantized, starting at {place} "
                    f"({node.op_type}). Calibrate the float model that it was made from."
                )
    return ""


def _refusal(inputs: tuple[InputSpec, ...], has_floats: bool) -> str:
    for spec in inputs:
        if spec.dtype.kind not in "biuf" or spec.dtype.isbuiltin != 1:
            return (
                f"input '{spec.name}' is not a tensor of a known rank, and of a type that NumPy "
                "has. Export the model so."
            )
    return "" if has_floats else "has no float tensor, so there is nothing to calibrate."
