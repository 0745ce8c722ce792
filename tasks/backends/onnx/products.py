"""Write a product with constant weights as a plain MatMul or Gemm, which steps can tune."""

import math
from string import ascii_letters

import numpy as np

from calispan.tasks.backends.onnx.rewriting import Rewriting


def plain_gemm(new: Rewriting) -> None:
    """With its factors in the weights and the bias."""
    (data, _, added), weights, bias = new.given(3), new.constant(1), new.constant(2)
    alpha, beta = (new.attributes.pop(name, 1) for name in ("alpha", "beta"))
    if weights is not None and (alpha, beta) != (1, 1) and (added is None or bias is not None):
        bias = None if bias is None else np.asarray(bias * beta)
        new.finish(new.op("Gemm", data, weights * alpha, bias, **new.attributes))


def plain_einsum(new: Rewriting) -> None:
    constants = [new.constant(position) for position in range(len(new.node.inputs))]
    if sorted(x is None for x in constants) != [False, True]:
        return
    side = int(constants[0] is not None)
    data, weights = new.node.inputs[side], constants[1 - side]
    assert data is not None and weights is not None
    found = _subscripts(
        new.attributes["equation"], side, None if data.shape is None else len(data.shape)
    )
    if not found:
        return
    given, own, made = found
    summed, added = [x for x in given if x in own], [x for x in own if x not in given]
    free = [x for x in given if x not in own]
    repeats = len(set(given)) < len(given) or len(set(own)) < len(own)
    if repeats or not summed or sorted(made) != sorted(free + added) or "." in own:
        return
    turns = list(given) != free + summed, list(made) != free + added
    if "." in given and (any(turns) or len(summed) > 1 or len(added) != 1):
        return
    lengths = [weights.shape[own.index(x)] for x in added]
    matrix = weights.transpose([own.index(x) for x in summed + added]).reshape(
        -1, math.prod(lengths)
    )
    if turns[0]:
        data = new.op("Transpose", data, perm=[given.index(x) for x in free + summed])
    if len(summed) > 1:
        data = new.op("Reshape", data, [0] * len(free) + [len(matrix)])
    result = new.op("MatMul", data, matrix)
    if len(added) != 1:
        result = new.op("Reshape", result, [0] * len(free) + lengths)
    if turns[1]:
        result = new.op("Transpose", result, perm=[(free + added).index(x) for x in made])
    new.finish(result)


def _subscripts(equation: str, side: int, rank: int | None) -> tuple[str, str, str] | None:
    """Of the data, the weights and the result. A dot is left for axes of an unknown number."""
    left, arrow, made = equation.replace(" ", "").replace("...", ".").partition("->")
    if len(terms := left.split(",")) != 2:
        return None
    given, own = terms[side], terms[1 - side]
    if not arrow:
        made = "".join(sorted(x for x in given + own if left.count(x) == 1))
    if rank is None:
        return given, own, made
    spare = "".join(x for x in ascii_letters if x not in equation)[: rank - len(given) + 1]
    return given.replace(".", spare), own, made.replace(".", spare)
