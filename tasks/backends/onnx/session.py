"""An ONNX Runtime session over a copy of the model that reduces its own tensors.

The optimiser does not fuse away a tensor that has another reader, so every observed tensor is
computed as the model states it, while convolutions still get their fast layout.
"""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from calispan.tasks.backends.onnx.describe import parse
from calispan.tasks.backends.onnx.engine import runtime_errors, start_session
from calispan.tasks.backends.onnx.skeleton import OWN_FILE, own_extent, skeleton
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.core.model import Loaded, Model

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceSum")
# These only move values about, so their output has the extremes of their input.
_REARRANGING = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_PREFIX = "calispan/"


class _RunningCopy:
    """The loaded model. ONNX Runtime lets threads run it at once, so they share its weights."""

    def __init__(self, loaded: Loaded, probes: Probes) -> None:
        model, reduce = loaded.model, probes.reduce
        # The runtime cannot take some weights from memory and others from their own files.
        proto = parse(loaded.content, model.label) if model.weight_files else skeleton(loaded)
        names = [tensor.name for tensor in model.tensors]
        flat = _insert_reductions(proto, model) if reduce else names
        self.exposed = {c: (names if probes.shaped else flat)[c] for c in probes.exposed}
        listed = {value.name for value in proto.graph.output}
        extra = sorted({*self.exposed.values(), *([_PREFIX] if reduce else [])} - listed)
        proto.graph.output.extend(map(helper.make_empty_tensor_value_info, extra))
        self.outputs = [*model.outputs, *extra]
        files = (
            {OWN_FILE: loaded.content} if any(map(own_extent, proto.graph.initializer)) else None
        )
        self.engine = start_session(proto, model.path.parent, files=files)


_in_use: WeakValueDictionary[object, _RunningCopy] = WeakValueDictionary()
_loading = threading.Lock()


class OnnxSession:
    def __init__(self, loaded: Loaded, probes: Probes) -> None:
        model, key = loaded.model, (loaded.model, probes)
        with _loading:
            copy = _in_use[key] = _in_use.get(key) or _RunningCopy(loaded, probes)
        self._model, self._copy = model, copy
        self._halves = [i for i, tensor in enumerate(model.tensors) if tensor.dtype == "float16"]
        self._results: dict[str, Any] = {}

    def run(self, inputs: Sequence[NDArray[Any]]) -> None:
        self._results = {}
        feed = {spec.name: tensor for spec, tensor in zip(self._model.inputs, inputs, strict=True)}
        with runtime_errors():
            values = self._copy.engine.run(self._copy.outputs, feed)
        self._results = dict(zip(self._copy.outputs, values, strict=True))

    def reductions(self) -> NDArray[np.float32]:
        packed: NDArray[np.float32] = self._results[_PREFIX].reshape(3, -1)
        if self._halves:
            packed[:2, self._halves] = _as_half(packed[:2, self._halves])
        return packed

    def tensor(self, column: int) -> NDArray[Any]:
        values: NDArray[Any] = self._results[self._copy.exposed[column]]
        return _as_half(values) if self._model.tensors[column].dtype == "float16" else values

    def outputs(self) -> list[NDArray[Any]]:
        return [self._results[name] for name in self._model.outputs]


def _as_half(values: NDArray[Any]) -> NDArray[np.float16]:
    """On a CPU, float16 operators compute in float32, and the cast between them is skipped."""
    with np.errstate(over="ignore"):
        return values.astype(np.float16)


def _insert_reductions(proto: Any, model: Model) -> list[str]:
    """Add the output that holds all minima, maxima and sums.

    Returns, for each column, a flat float32 tensor with its values. Exposing that one leaves the
    model's own tensors with the same readers, and so with the same kernels and the same bits.
    """
    graph = proto.graph
    if not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", 13))
    dtypes = {tensor.name: tensor.dtype for tensor in model.tensors}
    flat: dict[str, str] = {}
    shape = helper.make_tensor("", TensorProto.INT64, [1], [-1])
    nodes = [helper.make_node("Constant", [], [f"{_PREFIX}shape"], value=shape)]

    def reduce(name: str) -> None:
        source, flat[name] = name, f"{_PREFIX}{len(flat)}"
        if dtypes[name] != "float32":
            source = f"{flat[name]}/Cast"
            nodes.append(helper.make_node("Cast", [name], [source], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Reshape", [source, f"{_PREFIX}shape"], [flat[name]]))
        nodes.extend(
            helper.make_node(op, [flat[name]], [f"{flat[name]}/{op}"]) for op in _REDUCTIONS
        )

    for tensor in model.tensors:
        if tensor.key.kind == "input":
            reduce(tensor.name)
    for node in graph.node:
        nodes.append(node)
        for name in filter(dtypes.__contains__, node.output):
            if node.op_type in _REARRANGING and node.input[0] in flat:
                flat[name] = flat[node.input[0]]
            else:
                reduce(name)
    names = [flat[tensor.name] for tensor in model.tensors]
    scalars = [f"{name}/{op}" for op in _REDUCTIONS for name in names]
    nodes.append(helper.make_node("Concat", scalars, [_PREFIX], axis=0))
    del graph.node[:]
    graph.node.extend(nodes)
    return names
