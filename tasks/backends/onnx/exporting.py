"""Turn a working copy into the files that a user gets, without ever holding its weights."""

from typing import Any

import onnx
from onnx.external_data_helper import uses_external_data

from calispan.tasks.backends.onnx.defaults import with_defaults
from calispan.tasks.backends.onnx.external_data import (
    ALIGNMENT,
    external_bytes,
    point_to,
    put_inside,
    stored_tensors,
    take_in,
)
from calispan.tasks.backends.onnx.layout import nested
from calispan.tasks.backends.onnx.protos import parse
from calispan.tasks.models.files import MOST_BYTES, ModelFiles, Pieces
from calispan.tasks.models.model import Model


def exported(files: ModelFiles, original: Model, weights_name: str) -> list[Pieces]:
    content, folder = with_defaults(files.content, original), files.model.path.parent
    proto = parse(content, files.model.label)
    graphs = list(nested(proto.graph))
    # Any reader can infer the shapes inside, unless an operator is a runtime's own.
    for graph in () if any(node.domain for x in graphs for node in x.node) else graphs:
        graph.ClearField("value_info")
    if not files.model.weight_files:
        return [[proto.SerializeToString()]]
    apart = [(x, external_bytes(x, folder)) for x in stored_tensors(proto) if uses_external_data(x)]
    if len(content) + sum(len(values) for _, values in apart) <= MOST_BYTES:
        return [_in_one_file(proto, folder)]
    weights, offset = list[bytes | memoryview](), 0
    for tensor, values in apart:
        point_to(tensor, weights_name, offset, len(values))
        weights += [values, padding := bytes(-len(values) % ALIGNMENT)]
        offset += len(values) + len(padding)
    return [[proto.SerializeToString()], weights]


def _in_one_file(proto: Any, folder: Any) -> Pieces:
    """A message's fields may come in any order, so each large one can follow the rest."""
    initializers, stored = proto.graph.initializer, list[bytes | memoryview]()
    for position in reversed(range(len(initializers))):
        if uses_external_data(tensor := initializers[position]):
            values = _field(
                onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [external_bytes(tensor, folder)]
            )
            put_inside(tensor, b"")
            tensor.ClearField("raw_data")
            number = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
            stored[:0] = _field(number, [tensor.SerializeToString(), *values])
            del initializers[position]
    take_in(proto, folder)
    graph = _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, [proto.graph.SerializeToString(), *stored])
    proto.ClearField("graph")
    return [proto.SerializeToString(), *graph]


def _field(number: int, content: Pieces) -> Pieces:
    """In protobuf's wire format: a tag, the length in groups of 7 bits, and the content."""
    length, head = sum(map(len, content)), [number << 3 | 2]
    while length >= 128:
        length, head = length >> 7, [*head, length & 127 | 128]
    return [bytes([*head, length]), *content]
