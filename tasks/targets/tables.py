"""The targets, one table each. A format's first one is its default."""

from calispan.tasks.schemes.format import Format
from calispan.tasks.schemes.scheme import (
    DYNAMIC_INT8,
    INT8,
    INT16,
    ONES_UINT8,
    WEIGHTS_7,
    WEIGHTS_8,
    WEIGHTS_16,
    Scheme,
)
from calispan.tasks.targets.placement import Prices
from calispan.tasks.targets.target import Target

_STATIC = Scheme(WEIGHTS_8, INT8), Scheme(WEIGHTS_8, INT16)
# Without VNNI, an x86 kernel adds two products in 16 bits, which 8-bit weights can overflow.
_SAFE_ON_X86 = Scheme(WEIGHTS_7, INT8), *_STATIC, Scheme(WEIGHTS_7, INT16)
_DYNAMIC, _WEIGHTS, _ONES = (
    Scheme(WEIGHTS_8, DYNAMIC_INT8),
    Scheme(WEIGHTS_8),
    Scheme(ONES_UINT8, ONES_UINT8),
)
_NO_INTEGER_FORM = "SQUARE NEG SQUEEZE EXPAND_DIMS"

TARGETS = (
    Target(
        "cpu",
        "onnx",
        (*_SAFE_ON_X86, Scheme(WEIGHTS_7, DYNAMIC_INT8), _DYNAMIC, _WEIGHTS),
        has_hybrids=True,
        dynamic_products=True,
        is_here=True,
    ),
    # The only integer LSTM is ONNX Runtime's own.
    Target("openvino", "onnx", _SAFE_ON_X86[:2], lacking={"": "LSTM"}),
    Target(
        "qnn",
        "onnx",
        tuple(Scheme(WEIGHTS_8, Format(bits, signed=False, least_range=1e-4)) for bits in (8, 16)),
        has_float=False,
        lacking={"": "LSTM"},
        fixed_shapes=True,
        plain_kernels=True,
    ),
    Target(
        "tensorrt",
        "onnx",
        (Scheme(WEIGHTS_8, Format(8, symmetric=True)),),
        lacking={"": "LSTM Gather"},
        rounds_inputs_only=True,
        plain_kernels=True,
    ),
    Target("litert", "tflite", _STATIC, integer_io=True, has_hybrids=True, is_here=True),
    Target(
        "cpu",
        "tflite",
        (_STATIC[0], _DYNAMIC, _WEIGHTS),
        has_hybrids=True,
        is_here=True,
        # Those that XNNPACK takes in int8. Any other would split the model, and run slowly.
        fast="CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL ADD SUB MUL "
        "MAX_POOL_2D MEAN PAD RESIZE_BILINEAR LOGISTIC TANH CONCATENATION RESHAPE SLICE "
        "STRIDED_SLICE SPLIT TRANSPOSE",
        rewritten=f"{_NO_INTEGER_FORM} DIV RELU RELU6 RELU_N1_TO_1",
        prices=Prices(integer_multiply_add=0.35, float_value=12, integer_value=5, boundary=5),
    ),
    Target(
        "ethos-u",
        "tflite",
        _STATIC,
        integer_io=True,
        has_float=False,
        lacking={"": "DIV", "int16": "PRELU"},
        rewritten=_NO_INTEGER_FORM,
        fixed_shapes=True,
        plain_kernels=True,
    ),
    Target(
        "tflite-micro",
        "tflite",
        _STATIC,
        integer_io=True,
        lacking={"": "SQRT", "int16": "RESIZE_BILINEAR DIV GATHER MIRROR_PAD"},
        rewritten=f"{_NO_INTEGER_FORM} RELU6",
        fixed_shapes=True,
        plain_kernels=True,
    ),
    Target("one", "circle", (_ONES, Scheme(WEIGHTS_16, INT16)), integer_io=True),
    Target("litert", "circle", _STATIC, integer_io=True, is_here=True),
    Target(
        "onert",
        "circle",
        (_ONES, _STATIC[0]),
        integer_io=True,
        rewritten=_NO_INTEGER_FORM,
        # Of its CPU backend, at 0.1.0. Its int8 RESIZE_BILINEAR runs, but loses 15 dB.
        lacking={
            "": "DIV PACK PRELU RELU RELU6 STRIDED_SLICE",
            "int8": "BATCH_MATMUL FULLY_CONNECTED GATHER GELU LOGISTIC MAX_POOL_2D MAXIMUM MEAN "
            "MINIMUM RESIZE_BILINEAR RSQRT SLICE SPACE_TO_DEPTH SPLIT SQUARED_DIFFERENCE SUM TANH "
            "TRANSPOSE UNPACK",
        },
    ),
)
