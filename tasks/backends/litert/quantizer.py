"""Quantize .tflite models with ai-edge-quantizer."""

import re
from pathlib import Path
from typing import Any

from ai_edge_quantizer import quantizer, recipe

from calispan.tasks.backends import read_content
from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.calibration_results import quantization_values
from calispan.tasks.backends.litert.greeting import without_greeting
from calispan.tasks.backends.litert.running_copy import fold_float16_weights
from calispan.tasks.core.model import Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges


def weight_bits(dtype: str) -> tuple[int, ...]:
    return (8,)


def prepare(model: Model, dtype: str) -> bytes:
    tree = flatbuffer.parse(read_content(model), model.label)
    # With float16 weights, the quantizer reports success on a model that will not load.
    fold_float16_weights(tree)
    taken: set[bytes] = set()
    for graph in tree.subgraphs:
        _drop_unused_weights(tree, graph)
        for tensor in graph.tensors:  # It knows tensors by name.
            if not tensor.name or tensor.name in taken:
                tensor.name = b"%s_calispan_%d" % (tensor.name or b"tensor", len(taken))
            taken.add(tensor.name)
    return flatbuffer.serialise(tree)


def _drop_unused_weights(tree: Any, graph: Any) -> None:
    used = {index for node in (graph, *graph.operators) for index in node.inputs + node.outputs}
    for index, tensor in enumerate(graph.tensors):
        if index not in used and tensor.type == flatbuffer.Type.FLOAT16:
            tensor.buffer = 0
    kept = {tensor.buffer for g in tree.subgraphs for tensor in g.tensors}
    kept |= {entry.buffer for entry in tree.metadata or ()}
    for index, buffer in enumerate(tree.buffers):
        buffer.data = buffer.data if index in kept else None


def configured(content: bytes, precision: Precision) -> Any:
    settings = recipe.static_wi8_ai16() if precision.dtype == "int16" else recipe.static_wi8_ai8()
    tool = quantizer.Quantizer(bytearray(content), settings)
    # An operator's scope is its outputs' names, each ended by ";".
    for name in sorted(precision.in_float):
        scope = f"(^|;){re.escape(name)};"
        tool.update_quantization_recipe(scope, "*", algorithm_key="no_quantize")
    return tool


def quantize(model: Model, ranges: Ranges, precision: Precision, path: Path) -> None:
    with without_greeting():
        result = configured(read_content(model), precision).quantize(
            quantization_values(ranges), enable_progress_report=False
        )
    path.write_bytes(result.quantized_model)
