"""Insert the operators that reduce each tensor inside the graph, or keep it readable.

A tensor is reduced right after the operator that made it, while it is still in the cache.
XNNPACK's REDUCE_MIN and REDUCE_MAX can hide a NaN, so a SUM goes with them as a guard.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, opcode

_REDUCTIONS = (Op.REDUCE_MIN, Op.REDUCE_MAX, Op.SUM)
# These only move values about, so their output has the extremes of their input.
_REARRANGING = (Op.RESHAPE, Op.TRANSPOSE, Op.SQUEEZE, Op.EXPAND_DIMS)
_MAX_XNNPACK_RANK = 6


def expose(tree: Any, indices: Collection[int]) -> None:
    """Keep these tensors whole after a run."""
    graph = tree.subgraphs[0]
    made = (index for operator in graph.operators for index in operator.outputs)
    graph.outputs = list(dict.fromkeys([*graph.outputs, *(x for x in made if x in indices)]))


def insert_reductions(tree: Any, indices: Sequence[int]) -> int:
    """Add an output that holds these tensors' minima, then maxima, then sums."""
    prober = _Prober(GraphEditor(tree))
    graph, wanted = prober.editor.graph, set(indices)
    operators = prober.editor.take_operators()
    for index in sorted(wanted.difference(*(operator.outputs for operator in operators))):
        prober.reduce(index)
    for operator in operators:
        graph.operators.append(operator)
        for index in filter(wanted.__contains__, operator.outputs):
            if opcode(tree, operator) in _REARRANGING and operator.inputs[0] in prober.results:
                prober.results[index] = prober.results[operator.inputs[0]]
            else:
                prober.reduce(index)
    scalars = [prober.results[index][row] for row in range(3) for index in indices]
    options = schema.PackOptionsT(valuesCount=len(scalars))
    graph.outputs.append(prober.editor.apply(Op.PACK, scalars, [len(scalars)], options))
    return int(graph.outputs[-1])


class _Prober:
    def __init__(self, editor: GraphEditor) -> None:
        self.editor = editor
        self.results: dict[int, list[int]] = {}
        self._axes: dict[int, int] = {}

    def reduce(self, index: int) -> None:
        editor = self.editor
        tensor = editor.graph.tensors[index]
        values = constant_value(editor.tree, tensor)
        if values is not None:  # Folded weights: reduce them now, once.
            with np.errstate(all="ignore"):
                known = (values.min(), values.max(), values.sum())
            self.results[index] = [editor.constant(value) for value in known]
            return
        source, rank = index, len(tensor.shape)
        if tensor.type != Type.FLOAT32:
            source = editor.apply(Op.CAST, [source], tensor.shape)
        if not 0 < rank <= _MAX_XNNPACK_RANK:  # An empty shape may also mean an unknown rank.
            source, rank = _flattened(editor, source), 1
        if rank not in self._axes:
            self._axes[rank] = editor.constant(range(rank), np.int32)
        inputs = [source, self._axes[rank]]
        self.results[index] = [
            editor.apply(code, inputs, [], schema.ReducerOptionsT()) for code in _REDUCTIONS
        ]


def _flattened(editor: GraphEditor, index: int) -> int:
    size = math.prod(editor.graph.tensors[index].shape)
    return editor.apply(Op.RESHAPE, [index, editor.constant([-1], np.int32)], [size])
