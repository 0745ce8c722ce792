"""Insert the operators that reduce each tensor inside the graph, or keep it readable.

A tensor is reduced right after the operator that made it, while it is still in the cache.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, constant_value, opcode
from calispan.tasks.backends.reductions import RELU, ReductionPlan, Step, is_tame

_REARRANGING = {Op.RESHAPE, Op.TRANSPOSE, Op.SQUEEZE, Op.EXPAND_DIMS}
_STAYING_TAME = {
    *(Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.FULLY_CONNECTED, Op.BATCH_MATMUL),
    *(Op.ADD, Op.SUB, Op.MUL, Op.RELU6, Op.PRELU, Op.HARD_SWISH, Op.LOGISTIC, Op.TANH, Op.MEAN),
    *(Op.MAX_POOL_2D, Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR, Op.PAD, Op.CONCATENATION),
}
_MAX_XNNPACK_RANK = 6


def expose(tree: Any, indices: Collection[int]) -> None:
    """Keep these tensors whole after a run."""
    graph = tree.subgraphs[0]
    made = (index for operator in graph.operators for index in operator.outputs)
    graph.outputs = list(dict.fromkeys([*graph.outputs, *(x for x in made if x in indices)]))


def insert_reductions(
    tree: Any, indices: Sequence[int], suspects: Collection[int]
) -> tuple[ReductionPlan, int]:
    """Also gives the new output that holds the results."""
    plan = ReductionPlan(_steps(tree, set(indices)), indices, suspects)
    prober = _Prober(GraphEditor(tree), set(plan.guarded))
    graph, wanted = prober.editor.graph, set(indices).intersection(plan.reduced)
    operators = prober.editor.take_operators()
    for index in sorted(wanted.difference(*(operator.outputs for operator in operators))):
        prober.reduce(index)
    for operator in operators:
        graph.operators.append(operator)
        for index in filter(wanted.__contains__, operator.outputs):
            prober.reduce(index)
    rows = enumerate((plan.reduced, plan.reduced, plan.guarded))
    scalars = [prober.results[index][row] for row, own in rows for index in own]
    options = schema.PackOptionsT(valuesCount=len(scalars))
    graph.outputs.append(prober.editor.apply(Op.PACK, scalars, [len(scalars)], options))
    return plan, int(graph.outputs[-1])


def _steps(tree: Any, wanted: set[int]) -> dict[Hashable, Step]:
    graph = tree.subgraphs[0]
    operators = graph.operators
    given = sorted(wanted.difference(*(operator.outputs for operator in operators)))
    steps: dict[Hashable, Step] = {
        index: Step(steady=constant_value(tree, graph.tensors[index]) is not None)
        for index in given
    }
    for operator in operators:
        steps |= dict.fromkeys(filter(wanted.__contains__, operator.outputs), _step(tree, operator))
    return steps


def _step(tree: Any, operator: Any) -> Step:
    code, tensors = opcode(tree, operator), tree.subgraphs[0].tensors
    if code in _REARRANGING:
        return Step((operator.inputs[0],), moves=True)
    if code not in (*_STAYING_TAME, Op.RELU) or tensors[operator.outputs[0]].type != Type.FLOAT32:
        return Step()
    given = (x for x in operator.inputs if x >= 0 and tensors[x].type != Type.INT32)
    values = {index: constant_value(tree, tensors[index]) for index in given}
    inputs = tuple(index for index, each in values.items() if each is None)
    # Integer weights are only as tame as their scales.
    if not inputs or not all(
        x is None or (x.dtype.kind == "f" and is_tame(x)) for x in values.values()
    ):
        return Step()
    if code == Op.CONCATENATION:  # Any activation has been split off.
        return Step(inputs, True, joins=len(inputs) == len(values))
    if (
        code == Op.PAD
        and (amounts := constant_value(tree, tensors[operator.inputs[1]])) is not None
    ):
        return Step(inputs, True, pads=bool(amounts.any() and amounts.min() >= 0))
    return Step(inputs, True, monotonic=RELU if code == Op.RELU else None)


class _Prober:
    def __init__(self, editor: GraphEditor, guarded: Collection[Hashable]) -> None:
        self.editor, self._guarded = editor, guarded
        self.results: dict[Hashable, list[int]] = {}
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
        codes = [Op.REDUCE_MIN, Op.REDUCE_MAX, *[Op.SUM] * (index in self._guarded)]
        self.results[index] = [editor.apply(x, inputs, [], schema.ReducerOptionsT()) for x in codes]


def _flattened(editor: GraphEditor, index: int) -> int:
    size = math.prod(editor.graph.tensors[index].shape)
    return editor.apply(Op.RESHAPE, [index, editor.constant([-1], np.int32)], [size])
