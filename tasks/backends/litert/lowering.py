"""Rewrite circle's own operators as ones that LiteRT has, with the arithmetic of ONE's kernels.

Each ends in the original output tensor, so results stay keyed by the original operator.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, opcode, operator_name

_BINARY = {Op.ADD: schema.AddOptionsT, Op.SUB: schema.SubOptionsT, Op.MUL: schema.MulOptionsT}


def lower_circle_operators(tree: Any) -> None:
    for editor in GraphEditor.of_all(tree):
        for operator in editor.take_operators():
            if opcode(tree, operator) < 0:
                LOWERINGS[operator_name(tree, operator)](_Writer(editor), operator)
                editor.graph.operators[-1].outputs = operator.outputs
            else:
                editor.graph.operators.append(operator)
    for code in tree.operatorCodes:  # LiteRT looks up every listed code, used or not.
        if code.builtinCode < 0:
            code.builtinCode, code.version = Op.ADD, 1


def limitation(name: str, operator: Any, graph: Any) -> str:
    """How this use of the operator goes beyond ONE's own kernel, if it does."""
    options, shape = operator.builtinOptions, graph.tensors[operator.inputs[0]].shape
    ranks = {"INSTANCE_NORM": (3, 4), "ROPE": (4,), "GRU": (3,), "ATTENTION": (3,)}.get(name)
    if ranks and len(shape) not in ranks:
        return f"on a tensor of rank {len(shape)}"
    if name == "ROPE" and options and options.mode:
        return "in the mode GPT_J"
    if name == "GRU" and options and (options.returnSequences or options.fusedActivationFunction):
        return "with return_sequences or a fused activation"
    several = {"GRU": shape[1:2], "ATTENTION": shape[:2]}.get(name, ())
    return "on more than one sequence or token at once" if math.prod(several) > 1 else ""


class _Writer:
    """Adds float operators, and works out the shapes of their results."""

    def __init__(self, editor: GraphEditor) -> None:
        self.editor = editor

    def shape(self, x: int) -> list[int]:
        return list(self.editor.graph.tensors[x].shape)

    def numbers(self, values: Sequence[int]) -> int:
        return self.editor.constant(values, np.int32)

    def unary(self, code: int, x: int, options: Any = None) -> int:
        return self.editor.apply(code, [x], self.shape(x), options)

    def binary(self, code: int, x: int, y: int, activation: int = 0) -> int:
        shape = np.broadcast_shapes(self.shape(x), self.shape(y))
        return self.editor.apply(code, [x, y], shape, _BINARY[code](activation))

    def reshape(self, x: int, *shape: int) -> int:
        return self.editor.apply(Op.RESHAPE, [x, self.numbers(shape)], shape)

    def transpose(self, x: int, *order: int) -> int:
        shape = [self.shape(x)[axis] for axis in order]
        return self.editor.apply(Op.TRANSPOSE, [x, self.numbers(order)], shape)

    def part(self, x: int, axis: int, start: int, size: int) -> int:
        shape = self.shape(x)
        starts, sizes = [0] * len(shape), [-1] * len(shape)
        starts[axis], sizes[axis], shape[axis] = start, size, size
        return self.editor.apply(Op.SLICE, [x, self.numbers(starts), self.numbers(sizes)], shape)

    def mean(self, x: int, axes: Sequence[int]) -> int:
        shape = [1 if axis in axes else length for axis, length in enumerate(self.shape(x))]
        options = schema.ReducerOptionsT(keepDims=True)
        return self.editor.apply(Op.MEAN, [x, self.numbers(axes)], shape, options)

    def dense(self, x: int, weights: int, bias: int = -1) -> int:
        shape = [math.prod(self.shape(x)[:-1]), self.shape(weights)[0]]
        options = schema.FullyConnectedOptionsT()
        return self.editor.apply(Op.FULLY_CONNECTED, [x, weights, bias], shape, options)

    def product(self, x: int, y: int, turned: bool = False) -> int:
        shape = [*self.shape(x)[:-1], self.shape(y)[-2 if turned else -1]]
        options = schema.BatchMatMulOptionsT(adjY=turned)
        return self.editor.apply(Op.BATCH_MATMUL, [x, y], shape, options)

    def first_row(self, table: int, width: int) -> int:
        return self.part(self.reshape(table, math.prod(self.shape(table))), 0, 0, width)


def _norm(centred: bool, write: _Writer, operator: Any) -> None:
    x, *parameters = (index for index in operator.inputs if index >= 0)
    shape, options = write.shape(x), operator.builtinOptions
    axes = [1, 2] if centred and len(shape) == 4 else [len(shape) - 1]
    if centred and len(shape) == 3:  # ONE puts channels before the length.
        parameters = [write.reshape(each, math.prod(write.shape(each)), 1) for each in parameters]
    if centred:
        x = write.binary(Op.SUB, x, write.mean(x, axes))
    epsilon = write.editor.constant(getattr(options, "epsilon", 0))
    power = write.binary(Op.ADD, write.mean(write.unary(Op.SQUARE, x), axes), epsilon)
    gamma, *beta = parameters
    x = write.binary(Op.MUL, write.binary(Op.MUL, x, write.unary(Op.RSQRT, power)), gamma)
    activation = getattr(options, "fusedActivationFunction", 0)
    write.binary(Op.ADD, x, beta[0] if beta else write.editor.constant(0), activation)


def _rotated(write: _Writer, x: int, sines: int, cosines: int) -> int:
    """ONE's kernels read only the tables' first row, whatever the position."""
    width = write.shape(x)[-1]
    first, second = (write.part(x, -1, start, width // 2) for start in (0, width // 2))
    halves, options = [write.unary(Op.NEG, second), first], schema.ConcatenationOptionsT(axis=-1)
    turned = write.editor.apply(Op.CONCATENATION, halves, write.shape(x), options)
    straight = write.binary(Op.MUL, x, write.first_row(cosines, width))
    return write.binary(
        Op.ADD, straight, write.binary(Op.MUL, turned, write.first_row(sines, width))
    )


def _rope(write: _Writer, operator: Any) -> None:
    _rotated(write, *operator.inputs)


def _gru(write: _Writer, operator: Any) -> None:
    """The gates are update, reset and new, and the reset gate acts after its product.

    Against their names, ONE applies `hidden_hidden` to the input and `hidden_input` to the state.
    Where only the other way fits their shapes, that is taken.
    """
    x, *layers, state = operator.inputs
    (steps, _, width), units = write.shape(x), write.shape(state)[-1]
    on_input, on_state = layers[:2], layers[2:]
    if write.shape(on_input[0])[1] != width:
        on_input, on_state = on_state, on_input
    given, state = write.dense(x, *on_input), write.reshape(state, 1, units)
    for step in range(steps):
        sides = write.part(given, 0, step, 1), write.dense(state, *on_state)
        update, reset, new = ([write.part(x, 1, n * units, units) for x in sides] for n in range(3))
        kept, passed = (
            write.unary(Op.LOGISTIC, write.binary(Op.ADD, *gate)) for gate in (update, reset)
        )
        fresh = write.binary(Op.ADD, new[0], write.binary(Op.MUL, passed, new[1]))
        fresh = write.unary(Op.TANH, fresh)
        change = write.binary(Op.MUL, kept, write.binary(Op.SUB, state, fresh))
        state = write.binary(Op.ADD, fresh, change)
    write.reshape(state, *write.shape(operator.outputs[0]))


def _attention(write: _Writer, operator: Any) -> None:
    """One step of decoding: the token's key and value take their place in the caches first."""
    x, *weights, cosines, sines, mask, keys, values, position = operator.inputs
    _, length, heads, width = write.shape(keys)
    query, key, value = (write.reshape(write.dense(x, w), 1, 1, heads, width) for w in weights[:3])
    query, key = (_rotated(write, each, sines, cosines) for each in (query, key))
    editor = write.editor
    places = editor.constant(np.arange(length).reshape(1, length, 1, 1))
    here = editor.tensor([1, length, 1, 1], Type.BOOL)
    editor.operator(Op.EQUAL, [places, write.unary(Op.CAST, position)], [here])
    keys, values = (
        write.transpose(editor.apply(Op.SELECT_V2, [here, new, old], write.shape(old)), 0, 2, 1, 3)
        for new, old in ((key, keys), (value, values))
    )
    scores = write.product(write.reshape(query, 1, heads, 1, width), keys, turned=True)
    scores = write.binary(Op.MUL, scores, editor.constant(width**-0.5))
    scores = write.binary(Op.ADD, scores, write.first_row(mask, length))
    mixed = write.product(write.unary(Op.SOFTMAX, scores, schema.SoftmaxOptionsT(1.0)), values)
    result = write.dense(write.reshape(mixed, 1, heads * width), weights[3])
    write.reshape(result, *write.shape(operator.outputs[0]))


LOWERINGS: dict[str, Callable[[_Writer, Any], None]] = {
    "INSTANCE_NORM": partial(_norm, True),
    "RMS_NORM": partial(_norm, False),
    "ROPE": _rope,
    "GRU": _gru,
    "ATTENTION": _attention,
}
