"""A LiteRT interpreter over the running copy of a model."""

import gc
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.describe import observed_tensors
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, constant_value, opcode
from calispan.tasks.backends.litert.greeting import without_greeting
from calispan.tasks.backends.litert.probes import expose, insert_reductions
from calispan.tasks.backends.litert.running_copy import make_runnable
from calispan.tasks.backends.litert.special_values import repair_special_values
from calispan.tasks.backends.litert.subgraphs import (
    called,
    is_replayable,
    keep_subgraphs,
    replay_call,
)
from calispan.tasks.backends.litert.weights import load_tree
from calispan.tasks.backends.protocol import Enter, Probes
from calispan.tasks.backends.reductions import is_tame
from calispan.tasks.core.statistic import Repeats
from calispan.tasks.models.files import ModelFiles

# State that `reset_all_variables` does not reach. Only a new interpreter forgets it.
_HIDDEN_STATE = {Op.ASSIGN_VARIABLE, Op.RANDOM_UNIFORM, Op.RANDOM_STANDARD_NORMAL, Op.MULTINOMIAL}
# An interpreter refuses to run while a view of its memory lives. A sampling profiler, as each
# cluster worker has, can keep one alive in a frame that has already returned.
_VIEW_IS_HELD, _SECONDS_FOR_PROFILER = "reference to internal data", 0.5


class LiteRtSession:
    def __init__(self, loaded: ModelFiles, probes: Probes) -> None:
        tree = load_tree(loaded)
        subgraph = loaded.model.entry if probes.subgraph is None else probes.subgraph
        graph, observed = tree.subgraphs[subgraph], observed_tensors(tree)
        indices = {column: observed[column][1] for column in loaded.model.columns_of(subgraph)}
        self._calls = [
            (opcode(tree, operator), called(operator), list(operator.inputs))
            for operator in graph.operators
            if probes.calls and is_replayable(tree, operator)
        ]
        self._inputs, self._outputs = list(graph.inputs), list(graph.outputs)
        self._declared_shapes = [tuple(graph.tensors[index].shape) for index in graph.inputs]
        keep_subgraphs(tree, [subgraph])
        codes = {opcode(tree, operator) for each in tree.subgraphs for operator in each.operators}
        self._streams = streams = loaded.model.streams_inside and subgraph == loaded.model.entry
        has_variables = any(t.isVariable for g in tree.subgraphs for t in g.tensors)
        self._resets_variables = has_variables and not streams
        self._restarts = bool(codes & _HIDDEN_STATE) and not streams
        make_runnable(tree, keep_integers=probes.as_stored)
        if probes.exposed or probes.suspects:
            repair_special_values(tree)
        self.repeats = Repeats()
        if probes.reduce:
            suspects = {indices[column] for column in probes.suspects}
            self._plan, self._packed = insert_reductions(tree, list(indices.values()), suspects)
            self.repeats = self._plan.repeats(indices)
            stored = ((x, graph.tensors[indices[x]]) for x in self.repeats.steady)
            arrays = ((column, constant_value(tree, tensor)) for column, tensor in stored)
            self._wild_weights = {
                c: x.copy() for c, x in arrays if x is not None and not is_tame(x)
            }
        self._exposed = {x: indices[x] for x in probes.shown(self.repeats) | probes.suspects}
        expose(tree, {*self._exposed.values(), *(x for *_, given in self._calls for x in given)})
        GraphEditor(tree).drop_unused_buffers()
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._kernels = plain if probes.plain_kernels else OpResolverType.AUTO
        self._running_copy = flatbuffer.serialise(tree)
        self._start()

    def _start(self) -> None:
        with without_greeting():
            self._interpreter = Interpreter(
                model_content=self._running_copy,
                num_threads=1,
                experimental_op_resolver_type=self._kernels,
            )
            self._interpreter.allocate_tensors()
        self._shapes = self._declared_shapes
        self._used = False

    def run(self, inputs: Sequence[NDArray[Any]]) -> None:
        if self._used and self._restarts:
            self._start()
        try:
            self._run(inputs)
        except RuntimeError as error:
            if _VIEW_IS_HELD not in str(error):
                raise
            if self._streams:  # Starting anew would lose the state.
                time.sleep(_SECONDS_FOR_PROFILER)
                gc.collect()
            else:
                self._start()
            self._run(inputs)

    def _run(self, inputs: Sequence[NDArray[Any]]) -> None:
        self._used = True
        interpreter = self._interpreter
        shapes = [tensor.shape for tensor in inputs]
        if shapes != self._shapes:
            self._shapes = []  # In case the resize fails half-way.
            for index, shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, np.array(shape, np.int32))
            interpreter.allocate_tensors()
            self._shapes = shapes
        if self._resets_variables:
            interpreter.reset_all_variables()
        for index, tensor in zip(self._inputs, inputs, strict=True):
            interpreter.set_tensor(index, tensor)
        interpreter.invoke()

    def reductions(self) -> NDArray[np.float32]:
        return self._plan.completed(self._interpreter.get_tensor(self._packed))

    def tensor(self, column: int) -> NDArray[Any]:
        if column not in self._exposed:
            return self._wild_weights[column]
        return self._view(self._exposed[column])

    def outputs(self) -> list[NDArray[Any]]:
        return [self._view(index).copy() for index in self._outputs]

    def replay(self, enter: Enter) -> None:
        for code, subgraphs, given in self._calls:
            replay_call(code, subgraphs, [self._view(index).copy() for index in given], enter)

    def _view(self, index: int) -> NDArray[Any]:
        try:
            view: NDArray[Any] = self._interpreter.tensor(index)()
        except ValueError:  # An empty tensor may have no memory to view.
            view = self._interpreter.get_tensor(index)
        return view
