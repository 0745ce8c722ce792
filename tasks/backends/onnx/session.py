"""An ONNX Runtime session over a copy of the model that reduces its own tensors.

The optimiser does not fuse away a tensor that has another reader, so every observed tensor is
computed as the model states it, while convolutions still get their fast layout.
"""

import threading
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from calispan.tasks.backends.onnx.calls import (
    Call,
    calls_in,
    inputs_of,
    replay_call,
    standalone,
    type_for,
)
from calispan.tasks.backends.onnx.engine import runtime_errors, start_session
from calispan.tasks.backends.onnx.inference import declared_types
from calispan.tasks.backends.onnx.layout import nested
from calispan.tasks.backends.onnx.probes import PACKED, insert_reductions
from calispan.tasks.backends.onnx.protos import lay_out, parse, runnable
from calispan.tasks.backends.onnx.skeleton import OWN_FILE, own_extent, skeleton
from calispan.tasks.backends.onnx.thinning import insert_thinning, thinned
from calispan.tasks.backends.protocol import Enter, Probes
from calispan.tasks.backends.reductions import is_tame
from calispan.tasks.core.statistic import Repeats
from calispan.tasks.models.files import ModelFiles

_MOST_PREPACKED_BYTES = 2**30


class _RunningCopy:
    """The loaded model. ONNX Runtime lets threads run it at once, so they share its weights."""

    def __init__(
        self, loaded: ModelFiles, probes: Probes, example: Sequence[Any], shapes: Sequence[Any]
    ) -> None:
        """A subgraph need not declare its inputs' types, so they are taken from the `example`."""
        model, number = loaded.model, probes.subgraph or 0
        # The runtime cannot take some weights from memory and others from their own files.
        proto = (
            parse(loaded.content, model.label)
            if model.weight_files
            else skeleton(loaded.content, loaded.model.file_digest, loaded.model.label)
        )
        layout = lay_out(proto, model.label)
        body, values = layout.bodies[number], layout.values()
        self.inputs, self.own_outputs = inputs_of(body), [x.name for x in body.graph.output]
        self.calls = calls_in(body, layout.bodies) if probes.calls else []
        if number:
            declared, given = (
                declared_types(proto.graph),
                zip(self.inputs, example, shapes, strict=True),
            )
            proto = standalone(
                proto, body, {x: type_for(v, declared.get(x), s) for x, v, s in given}
            )
        proto = runnable(proto)
        tensors = {column: model.tensors[column] for column in model.columns_of(number)}
        names = {column: values[tensor.key] for column, tensor in tensors.items()}
        self.halves = [i for i, tensor in enumerate(tensors.values()) if tensor.dtype == "float16"]
        self.exposed = {column: names[column] for column in probes.exposed}
        self.repeats = Repeats()
        if probes.reduce:
            dtypes = [(names[column], tensor.dtype) for column, tensor in tensors.items()]
            suspects = {names[column] for column in probes.suspects}
            # A float16 output would be rounded, where the runtime otherwise passes float32 on.
            flattenable = () if probes.derived else probes.exposed
            halves = {x for x in flattenable if tensors[x].dtype == "float16"}
            copied = probes.suspects | halves
            self.plan, flat = insert_reductions(
                proto, loaded.content, dtypes, suspects, {names[column] for column in copied}
            )
            self.repeats = self.plan.repeats(names)
            # Suspects make no more of the model's own tensors outputs, which could change kernels.
            direct = probes.shown(self.repeats) - halves
            self.exposed = {column: flat[names[column]] for column in copied}
            self.exposed |= {column: names[column] for column in direct}
            constants = {x.output[0]: x for x in proto.graph.node if x.op_type == "Constant"}
            stored = ((x, constants[names[x]].attribute[0].t) for x in self.repeats.steady)
            arrays = ((column, numpy_helper.to_array(tensor)) for column, tensor in stored)
            self.wild_weights = {column: x for column, x in arrays if not is_tame(x)}
        copies = insert_thinning(proto, set(self.exposed.values())) if probes.thin else {}
        self.to_thin = {x for x, name in self.exposed.items() if probes.thin and name not in copies}
        self.exposed = {column: copies.get(name, name) for column, name in self.exposed.items()}
        passed = (x for call in self.calls for x in chain(call.node.input, *call.captured) if x)
        wanted = {*self.exposed.values(), *([PACKED] * probes.reduce), *passed}
        listed = [value.name for value in proto.graph.output]
        extra = sorted(wanted - {*listed, *self.inputs})
        proto.graph.output.extend(map(helper.make_empty_tensor_value_info, extra))
        self.outputs = [*listed, *extra]
        files = (
            {OWN_FILE: loaded.content} if any(map(own_extent, proto.graph.initializer)) else None
        )
        self.engine = start_session(
            proto,
            model.path.parent,
            files=files,
            fuse_qdq=probes.as_stored and not probes.plain_kernels,
            probed=probes.reduce or bool(copies),
            prepack=not model.scratch or loaded.size < _MOST_PREPACKED_BYTES or _is_packed(proto),
        )


def _is_packed(proto: Any) -> bool:
    """Its fast kernel, whose results are its own, needs prepacked weights."""
    return any(
        node.op_type == "MatMulNBits" for graph in nested(proto.graph) for node in graph.node
    )


_in_use: WeakValueDictionary[object, _RunningCopy] = WeakValueDictionary()
_loading = threading.Lock()


class OnnxSession:
    def __init__(self, loaded: ModelFiles, probes: Probes) -> None:
        self._model, self._results = loaded.model, dict[str, Any]()
        self._shapes: object = None
        own = loaded.model.columns_of(probes.subgraph) if probes.subgraph else ()
        self._scans = any(loaded.model.tensors[column].op_type == "Scan" for column in own)
        self._of_subgraph = (loaded, probes) if probes.subgraph else None
        if not self._of_subgraph:
            self._load(loaded, probes, ())

    def _load(self, loaded: ModelFiles, probes: Probes, example: Sequence[Any]) -> None:
        """Lengths can change from turn to turn, so they are left open, except for a Scan."""
        found = (getattr(value, "shape", None) for value in example)
        shapes = tuple(x if self._scans or not x else (None,) * len(x) for x in found)
        if shapes != self._shapes:
            key = loaded.model, probes, shapes
            with _loading:
                copy = _in_use.get(key) or _RunningCopy(loaded, probes, example, shapes)
                self._copy = _in_use[key] = copy
            self._shapes = shapes

    def run(self, inputs: Sequence[NDArray[Any]]) -> None:
        if self._of_subgraph:
            self._load(*self._of_subgraph, inputs)
        self._results = feed = dict(zip(self._copy.inputs, inputs, strict=True))
        with runtime_errors():
            values = self._copy.engine.run(self._copy.outputs, feed)
        self._results.update(zip(self._copy.outputs, values, strict=True))

    def reductions(self) -> NDArray[np.float32]:
        packed = self._copy.plan.completed(self._results[PACKED])
        if halves := self._copy.halves:
            packed[:2, halves] = _as_half(packed[:2, halves])
        return packed

    @property
    def repeats(self) -> Repeats:
        return self._copy.repeats

    def tensor(self, column: int) -> NDArray[Any]:
        if column not in self._copy.exposed:
            return self._copy.wild_weights[column]
        values: NDArray[Any] = self._results[self._copy.exposed[column]]
        values = thinned(values) if column in self._copy.to_thin else values
        return _as_half(values) if self._model.tensors[column].dtype == "float16" else values

    def outputs(self) -> list[NDArray[Any]]:
        return [self._results[name] for name in self._copy.own_outputs]

    def replay(self, enter: Enter) -> None:
        for call in self._copy.calls:
            inputs = [self._results.get(name) for name in call.node.input]
            replay_call(call.node, inputs, partial(self._run_body, enter, call))

    def _run_body(self, enter: Enter, call: Call, which: int, inputs: Sequence[Any]) -> list[Any]:
        outer = (self._results[name] for name in call.captured[which])
        return enter(call.bodies[which], [*inputs, *outer])


def _as_half(values: NDArray[Any]) -> NDArray[np.float16]:
    """On a CPU, float16 operators compute in float32, and the cast between them is skipped."""
    with np.errstate(over="ignore"):
        return values.astype(np.float16)
