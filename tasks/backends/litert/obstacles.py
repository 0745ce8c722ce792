"""What a .tflite or .circle file can hold that has no float meaning here, each by its name."""

from collections.abc import Iterator
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.flatbuffer import opcode, operator_name, schema_class
from calispan.tasks.backends.litert.lowering import LOWERINGS, limitation
from calispan.tasks.backends.litert.weights import CIRCLE_TYPES
from calispan.tasks.support.errors import listing

Activation = schema.ActivationFunctionType

# Their activation is part of the cell, and their kernels do apply it.
_RECURRENT = ("RNN", "LSTM", "SVDF", "GRU")
_DATA_FORMAT_SLOT = 14  # Where SubGraph's vtable had it, up to circle 0.6.
_OTHER_TYPES = {-6: "MXFP4", -7: "MXINT8"}


def obstacles(tree: Any, content: bytes) -> str:
    found = sorted(set(_found(tree, content)))
    if not found:
        return ""
    return f"uses {listing(found)}, which cannot be run in float. Export the model without that."


def fused_activation(tree: Any, operator: Any) -> int:
    """The one that is applied to the operator's result."""
    code = int(getattr(operator.builtinOptions, "fusedActivationFunction", Activation.NONE))
    return 0 if code and operator_name(tree, operator).endswith(_RECURRENT) else code


def _found(tree: Any, content: bytes) -> Iterator[str]:
    is_circle = content[4:8] == b"CIR0"
    for number, graph in enumerate(tree.subgraphs):
        for operator in graph.operators:
            if opcode(tree, operator) < 0:
                name = operator_name(tree, operator)
                if name not in LOWERINGS:
                    yield f"the operator {name}"
                elif problem := limitation(name, operator, graph):
                    yield f"{name} {problem}"
            activation = fused_activation(tree, operator)
            if activation == Activation.SIGN_BIT:
                yield "a fused SIGN_BIT"
            elif activation == Activation.TANH and not is_circle:
                yield f"a fused TANH, which LiteRT drops from {operator_name(tree, operator)}"
        for tensor in graph.tensors:
            if tensor.type < 0 and tensor.type not in CIRCLE_TYPES:
                yield f"the type {_OTHER_TYPES.get(tensor.type, tensor.type)}"
            if getattr(tensor, "compressionType", 0):
                yield "HUFFMAN-compressed weights"
        if is_circle and _is_channels_first(content, number):
            yield "the data format CHANNELS_FIRST"


def _is_channels_first(content: bytes, subgraph: int) -> bool:
    """Today's schema no longer reads that field."""
    table = schema_class(content, "Model").GetRootAs(content).Subgraphs(subgraph)._tab
    offset = table.Offset(_DATA_FORMAT_SLOT)
    return bool(offset and content[table.Pos + offset] == 1)
