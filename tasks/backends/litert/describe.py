"""Find a .tflite or .circle model's inputs, its observable tensors and its obstacles."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.flatbuffer import DTYPES, Op, Type, opcode, operator_name, text
from calispan.tasks.backends.litert.lowering import LOWERED
from calispan.tasks.core.errors import listing, plural
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec, Tensor, TensorKey

FLOAT_TYPES = (Type.FLOAT32, Type.FLOAT16, Type.FLOAT64)
_CONTROL_FLOW = (Op.IF, Op.WHILE, Op.CALL_ONCE, Op.STABLEHLO_WHILE, Op.STABLEHLO_COMPOSITE)
_SHUFFLED_FLOAT_WEIGHTS = 127


def describe(path: Path, content: bytes) -> Model:
    tree = flatbuffer.parse(content, str(path))
    graph = tree.subgraphs[0]
    observed = observed_tensors(tree)
    digest = hashlib.sha256(content).hexdigest()
    return Model(
        label=str(path),
        path=path.absolute(),
        format=flatbuffer.FORMATS[content[4:8]],
        digest=digest,
        file_digest=digest,
        inputs=tuple(_input_spec(graph.tensors[index]) for index in graph.inputs),
        tensors=tuple(tensor for tensor, _ in observed),
        outputs=tuple(text(graph.tensors[index].name) for index in graph.outputs),
        operators=len(graph.operators),
        skipped=len(list(_activations(tree))) - len(observed),
        copied_outputs=len(graph.outputs) - len(set(graph.outputs) - set(graph.inputs)),
        refusal=_quantized(tree) or _circle_only(tree) or _unusable(tree),
        caveat=_caveat(tree),
    )


def observed_tensors(tree: Any) -> list[tuple[Tensor, int]]:
    """The main graph's float inputs and operator outputs, each with its tensor index."""
    observed = []
    for key, op_type, index in _activations(tree):
        tensor = tree.subgraphs[0].tensors[index]
        if tensor.type in FLOAT_TYPES:
            dtype = DTYPES[tensor.type].name
            observed.append(
                (Tensor(key, text(tensor.name), op_type, dtype, len(tensor.shape)), index)
            )
    return observed


def _activations(tree: Any) -> Iterator[tuple[TensorKey, str, int]]:
    graph = tree.subgraphs[0]
    for position, index in enumerate(graph.inputs):
        yield TensorKey(0, 0, "input", position), "INPUT", index
    for position, operator in enumerate(graph.operators):
        for output, index in enumerate(operator.outputs):
            if index >= 0:
                yield TensorKey(0, 0, "op", position, output), operator_name(tree, operator), index


def _input_spec(tensor: Any) -> InputSpec:
    declared = flatbuffer.ints(tensor.shapeSignature) or tensor.shape
    shape = tuple(None if length < 0 else length for length in declared)
    return InputSpec(text(tensor.name), DTYPES.get(tensor.type, np.dtype(object)), shape)


def _quantized(tree: Any) -> str:
    graph = tree.subgraphs[0]
    for key, op_type, index in _activations(tree):
        tensor = graph.tensors[index]
        # A float model may still take and return quantized tensors, and unpack its weights.
        at_edge = op_type in ("INPUT", "DENSIFY") or (
            op_type == "QUANTIZE" and index in graph.outputs
        )
        if tensor.type not in FLOAT_TYPES and flatbuffer.has_scale(tensor) and not at_edge:
            return (
                f"its activations are already quantized, starting at {key} ({op_type}). "
                "Calibrate the float model that it was made from."
            )
    return ""


def _circle_only(tree: Any) -> str:
    found = set()
    for graph in tree.subgraphs:
        for operator in graph.operators:
            if opcode(tree, operator) < 0 and operator_name(tree, operator) not in LOWERED:
                found.add(f"the operator {operator_name(tree, operator)}")
            if getattr(operator.builtinOptions, "weightsFormat", 0) == _SHUFFLED_FLOAT_WEIGHTS:
                found.add("FULLY_CONNECTED with shuffled weights")
        for tensor in graph.tensors:
            if tensor.type < 0 or getattr(tensor, "compressionType", 0):
                found.add("compressed or block-quantized weights")
    if not found:
        return ""
    return (
        f"uses {listing(sorted(found))}, which only circle has and LiteRT cannot run. "
        "Export the model without that fusion or conversion."
    )


def _unusable(tree: Any) -> str:
    graph = tree.subgraphs[0]
    for position, index in enumerate(graph.inputs):
        if graph.tensors[index].type not in DTYPES:
            return f"input {position} is not numeric. Export the model with numeric inputs."
    if not observed_tensors(tree):
        return "has no float tensor, so there is nothing to calibrate."
    return ""


def _caveat(tree: Any) -> str:
    if len(tree.subgraphs) == 1:
        return ""
    callers = [
        f"op_{position} ({operator_name(tree, operator)})"
        for position, operator in enumerate(tree.subgraphs[0].operators)
        if opcode(tree, operator) in _CONTROL_FLOW
    ]
    others = plural(len(tree.subgraphs) - 1, "other subgraph")
    called = f", called by {listing(callers, 20)}" if callers else ""
    return f"only the main graph is recorded, not the tensors inside its {others}{called}."
