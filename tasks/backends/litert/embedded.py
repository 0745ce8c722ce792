"""Ranges inside a copy of a .circle or .tflite model, where ONE's quantizer looks for them."""

import struct

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.attachments import (
    attach,
    split_attachments,
    with_attachments_of,
)
from calispan.tasks.backends.litert.describe import observed_tensors
from calispan.tasks.backends.litert.flatbuffer import schema_class
from calispan.tasks.core.ranges import Ranges

_TENSORS_SLOT = 4  # Where SubGraph's vtable has its first field.
_ALIGNMENT = 16


def embed(ranges: Ranges, content: bytes, label: str) -> bytes:
    """Append a new table for each observed tensor, and point the graph at it.

    Every other byte stays where it is, so nothing is lost to a schema that we do not know.
    """
    observed = observed_tensors(flatbuffer.parse(content, label))
    model, builder = schema_class(content, "Model").GetRootAs(content), flatbuffers.Builder()
    tables = {}
    for column in np.flatnonzero(ranges.usable):
        graph, index = model.Subgraphs(observed[column][0].key.subgraph), observed[column][1]
        tensor = schema_class(content, "TensorT").InitFromObj(graph.Tensors(index))
        # ONE's quantizer appends to any scale that it finds, so an old one must go.
        tensor.quantization = schema.QuantizationParametersT(
            [float(ranges.minima[column])], [float(ranges.maxima[column])]
        )
        pointers = graph._tab.Vector(graph._tab.Offset(_TENSORS_SLOT))
        tables[pointers + 4 * index] = tensor.Pack(builder)
    builder.Prep(_ALIGNMENT, 0)

    body, attachments = split_attachments(content)
    patched = bytearray(body) + bytes(-len(body) % _ALIGNMENT) + builder.Bytes[builder.Head() :]
    for place, from_end in tables.items():
        struct.pack_into("<I", patched, place, len(patched) - from_end - place)
    return attach(bytes(patched), attachments)


def with_profile_tables(content: bytes, label: str) -> bytes:
    """Add ONE's provenance tables, in which each operator is its own source, if they are absent."""
    tree = flatbuffer.parse(content, label)
    if any(entry.name == b"ONE_op_table" for entry in tree.metadata or ()):
        return content
    graph = tree.subgraphs[0]
    sources = operators = struct.pack("<I", len(graph.operators))
    for position, operator in enumerate(graph.operators):
        name = (graph.tensors[operator.outputs[0]].name or b"") if operator.outputs else b""
        sources += struct.pack("<II", position, len(name) + 1) + name + b"\0"
        operators += struct.pack("<III", position, 1, position)
    tree.metadata = [entry for entry in tree.metadata or () if entry.name != b"ONE_source_table"]
    for title, table in {"ONE_source_table": sources, "ONE_op_table": operators}.items():
        tree.metadata.append(schema.MetadataT(title, len(tree.buffers)))
        tree.buffers.append(schema.BufferT(np.frombuffer(table, np.uint8)))
    return with_attachments_of(content, flatbuffer.serialise(tree, content[4:8]))
