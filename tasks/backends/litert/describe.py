"""Find a .tflite or .circle model's inputs, its observable tensors and its obstacles."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.flatbuffer import DTYPES, Op, Type, opcode, operator_name, text
from calispan.tasks.backends.litert.metadata import stated_pixels
from calispan.tasks.backends.litert.obstacles import obstacles
from calispan.tasks.backends.litert.subgraphs import (
    CALLS,
    entries,
    is_replayable,
    keeps_state,
    observed_subgraphs,
    reachable,
)
from calispan.tasks.graph.tensors import InputSpec, Tensor, TensorKey
from calispan.tasks.models.model import Model, Signature
from calispan.tasks.models.weight_files import weight_files
from calispan.tasks.support.errors import CalispanError, listing

FLOAT_TYPES = (Type.FLOAT32, Type.FLOAT16, Type.FLOAT64)
_TABLES = {Op.GATHER: 0, Op.EMBEDDING_LOOKUP: 1}


def describe(path: Path, content: bytes) -> Model:
    tree = flatbuffer.parse(content, str(path))
    try:
        subgraphs = observed_subgraphs(tree)
    except IndexError as error:
        raise CalispanError(f"{path}: a subgraph is missing. Export the model again.") from error
    graph, main, observed = tree.subgraphs[0], _signature(tree, "", 0), observed_tensors(tree)
    digest = hashlib.sha256(content).hexdigest()
    groups = getattr(tree, "externalBufferGroups", None) or ()
    files = weight_files(path, filter(None, (text(group.name) for group in groups)))
    nothing = "" if observed else "has no float tensor, so there is nothing to calibrate."
    return Model(
        label=str(path),
        path=path.absolute(),
        format=flatbuffer.FORMATS[content[4:8]],
        digest=digest,
        file_digest=digest,
        weight_files=files,
        inputs=main.inputs,
        tensors=tuple(tensor for tensor, _ in observed),
        outputs=main.outputs,
        operators=len(graph.operators),
        skipped=len(list(_activations(tree))) - len(observed),
        copied_outputs=len(graph.outputs) - len(set(graph.outputs) - set(graph.inputs)),
        refusal=_quantized(tree) or obstacles(tree, content) or nothing,
        caveat=_caveat(tree, subgraphs),
        subgraphs=tuple(subgraphs.values()) if len(subgraphs) > 1 else (),
        signatures=tuple(
            _signature(tree, text(each.signatureKey), each.subgraphIndex)
            for each in tree.signatureDefs or ()
        ),
        pixels=stated_pixels(tree),
        stateful=frozenset(entry for entry in entries(tree) if keeps_state(tree, entry)),
    )


def observed_tensors(tree: Any) -> list[tuple[Tensor, int]]:
    """The float inputs and operator outputs, each with its index in its subgraph."""
    observed = []
    for key, op_type, index in _activations(tree):
        tensor = tree.subgraphs[key.subgraph].tensors[index]
        if tensor.type in FLOAT_TYPES:
            dtype = DTYPES[tensor.type].name
            observed.append(
                (Tensor(key, text(tensor.name), op_type, dtype, len(tensor.shape)), index)
            )
    return observed


def _activations(tree: Any) -> Iterator[tuple[TensorKey, str, int]]:
    for number in observed_subgraphs(tree):
        graph = tree.subgraphs[number]
        for position, index in enumerate(graph.inputs):
            yield TensorKey(0, number, "input", position), "INPUT", index
        for position, operator in enumerate(graph.operators):
            for output, index in enumerate(operator.outputs):
                if index >= 0:
                    key = TensorKey(0, number, "op", position, output)
                    yield key, operator_name(tree, operator), index


def _signature(tree: Any, name: str, subgraph: int) -> Signature:
    graph = tree.subgraphs[subgraph]
    inputs = tuple(_input_spec(graph.tensors[index]) for index in graph.inputs)
    return Signature(
        name, subgraph, inputs, tuple(text(graph.tensors[i].name) for i in graph.outputs)
    )


def _input_spec(tensor: Any) -> InputSpec:
    declared = flatbuffer.ints(tensor.shapeSignature) or tensor.shape
    shape = tuple(None if length < 0 else length for length in declared)
    return InputSpec(text(tensor.name), DTYPES.get(tensor.type, np.dtype(object)), shape)


def _quantized(tree: Any) -> str:
    for key, op_type, index in _activations(tree):
        graph = tree.subgraphs[key.subgraph]
        tensor = graph.tensors[index]
        if tensor.type in FLOAT_TYPES or not flatbuffer.has_scale(tensor):
            continue
        # A float model may still take and return quantized tensors, and unpack its weights.
        at_edge = op_type == "INPUT" or (op_type == "QUANTIZE" and index in graph.outputs)
        if not at_edge and not _reads_weights(tree, graph, graph.operators[key.position]):
            return (
                f"its activations are already quantized, starting at {key} ({op_type}). "
                "Calibrate the float model that it was made from."
            )
    return ""


def _reads_weights(tree: Any, graph: Any, operator: Any) -> bool:
    position = {**_TABLES, Op.DENSIFY: 0, Op.QUANTIZE: 0}.get(opcode(tree, operator))
    return position is not None and flatbuffer.is_constant(
        tree, graph.tensors[operator.inputs[position]]
    )


def _caveat(tree: Any, observed: Iterable[int]) -> str:
    if len(tree.subgraphs) == 1:
        return ""
    closed = [
        f"{TensorKey(0, number, 'op', position)} ({operator_name(tree, operator)})"
        for number in observed
        for position, operator in enumerate(tree.subgraphs[number].operators)
        if opcode(tree, operator) in CALLS and not is_replayable(tree, operator)
    ]
    unused = sorted(set(range(len(tree.subgraphs))) - set(reachable(tree, entries(tree))))
    places = {
        f"inside {listing(closed, 20)}, which keep state in variables": closed,
        f"of subgraph {listing(unused)}, which no signature leads to": unused,
    }
    words = " or those ".join(place for place, found in places.items() if found)
    return words and f"nothing is recorded of the tensors {words}."
