"""Put a float .tflite model into a form that ai-edge-quantizer gets right."""

from typing import Any

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.running_copy import fold_float16_weights
from calispan.tasks.core.model import Loaded


def prepare(loaded: Loaded, dtype: str) -> bytes:
    tree = flatbuffer.parse(loaded.content, loaded.model.label)
    # With float16 weights, the quantizer reports success on a model that will not load.
    fold_float16_weights(tree)
    flatbuffer.name_uniquely(tree)  # It knows tensors by name.
    for graph in tree.subgraphs:
        _drop_unused_weights(tree, graph)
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
