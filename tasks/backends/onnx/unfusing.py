"""Take the weights out of ONNX Runtime's fused operators, into layers that can be quantized.

A fused operator with no matrix in it, such as SkipLayerNormalization, is faster as it is.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from calispan.tasks.backends.onnx.fused_forms import RUNTIME_DOMAIN
from calispan.tasks.backends.onnx.rewriting import Rewriting

_PARAMETERS = ("alpha", "beta", "gamma")


def _convolution(new: Rewriting) -> None:
    *given, added = new.given(4)
    activation = new.attributes.pop("activation", "")
    parameters = new.attributes.pop("activation_params", ())
    result = new.op("Conv", *given, **new.attributes)
    result = result if added is None else new.op("Add", result, added)
    if activation == "Clip":
        result = new.op("Clip", result, *(np.array(x, np.float32) for x in parameters))
    elif activation:
        result = new.op(activation, result, **dict(zip(_PARAMETERS, parameters, strict=False)))
    new.finish(result)


def _gemm(new: Rewriting) -> None:
    activation, own = new.attributes.pop("activation", ""), new.attributes
    parameters = {x: own.pop(f"activation_{x}") for x in _PARAMETERS if f"activation_{x}" in own}
    result = new.op("Gemm", *new.given(3), **own)
    new.finish(new.op(activation, result, **parameters) if activation else result)


def _product(new: Rewriting) -> None:
    weights, own = new.constant(1), new.attributes
    if weights is None or weights.ndim != 2 or own.get("transBatchA") or own.get("transBatchB"):
        return
    (data,) = new.given(1)
    if own.get("transA"):
        if data is None or data.shape is None:
            return
        *leading, rows, columns = range(len(data.shape))
        data = new.op("Transpose", data, perm=[*leading, columns, rows])
    matrix = (weights.T if own.get("transB") else weights) * own.get("alpha", 1)
    new.finish(new.op("MatMul", data, matrix.astype(weights.dtype)))


def _embedding(new: Rewriting) -> None:
    tokens, segments, words, places, kinds, gain, shift, mask, positions = new.given(9)
    shape = new.op("Shape", tokens)
    if positions is None:
        zero, one = np.array(0), np.array(1)
        positions = new.op("Range", zero, new.op("Gather", shape, one, name="length"), one)
    total = new.op("Gather", words, tokens, name="words")
    total = new.op("Add", total, new.op("Gather", places, positions, name="positions"))
    if segments is not None:
        total = new.op("Add", total, new.op("Gather", kinds, segments, name="segments"))
    if mask is None:
        zeros = ir.tensor(np.zeros(1, np.int32))
        lengths = new.op("ConstantOfShape", new.op("Slice", shape, [0], [1]), value=zeros)
    else:
        lengths = new.op("ReduceSum", mask, [1], keepdims=0)
    epsilon = new.attributes.get("epsilon", 1e-12)
    new.finish(new.op("LayerNormalization", total, gain, shift, epsilon=epsilon), lengths, total)


def _attention(new: Rewriting) -> None:
    """Three products, and the runtime's attention that has no weights."""
    data, _, bias, mask, past, added = new.given(6)
    weights, own = new.constant(1), new.attributes
    if weights is None or own.get("do_rotary") or own.get("past_present_share_buffer"):
        return
    widths = own.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    matrices = zip(
        ("query", "key", "value"), np.hsplit(weights, np.cumsum(widths)[:2]), strict=True
    )
    products = [new.op("MatMul", data, matrix, name=name) for name, matrix in matrices]
    caches = [new.op("Gather", past, np.array(i)) for i in range(2) if past is not None]
    shared = ("num_heads", "scale", "mask_filter_value", "unidirectional")
    settings = {name: own[name] for name in shared if name in own}
    result = new.op("MultiHeadAttention", *products, bias, mask, added, *caches, **settings)
    presents = any(output.name for output in new.node.outputs[1:])
    _, *halves = new.outputs(result, 3 if presents else 1, RUNTIME_DOMAIN)
    halves = [new.op("Unsqueeze", half, [0]) for half in halves]
    new.finish(result, new.op("Concat", *halves, axis=0) if presents else None)


FUSED: dict[str, Callable[[Rewriting], None]] = {
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _product,
    "TransposeMatMul": _product,
    "EmbedLayerNormalization": _embedding,
    "Attention": _attention,
}
