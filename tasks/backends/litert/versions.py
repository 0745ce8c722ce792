"""Operator versions, by which an older LiteRT knows that it lacks a kernel and says so.

The numbers are those of TensorFlow's op_version.cc, for what quantizing changes.
"""

import copy
from typing import Any

from calispan.tasks.backends.litert.flatbuffer import Type, blocks_of, has_scale, operator_name

_COMMON = """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE GREATER_EQUAL LESS
LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX
TANH TOPK_V2"""
_INT8_ONLY = """ARG_MAX ARG_MIN DEPTH_TO_SPACE GELU GREATER L2_NORMALIZATION LESS_EQUAL LOG_SOFTMAX
SPACE_TO_DEPTH SPLIT_V SQUARED_DIFFERENCE STRIDED_SLICE SUM TRANSPOSE_CONV"""
_BY_TYPE = {
    **dict.fromkeys(_COMMON.split(), (2, 3)),
    **dict.fromkeys(_INT8_ONLY.split(), (2, 1)),
    **dict.fromkeys(("GATHER", "MAXIMUM", "MINIMUM", "MUL", "SLICE", "SPLIT", "UNPACK"), (2, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "NOT_EQUAL"), (2, 4)),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (2, 4)),
    **dict.fromkeys(("SUB", "TRANSPOSE", "EQUAL"), (2, 5)),
    **dict.fromkeys(("EXP", "LOG", "REDUCE_PROD", "SQRT"), (2, 2)),
    **dict.fromkeys(("REVERSE_V2", "TILE", "SVDF"), (3, 1)),
    **dict.fromkeys(("BROADCAST_TO", "FILL"), (3, 3)),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "GATHER_ND": (1, 3),
    "LEAKY_RELU": (1, 2),
}
"""For int8 and for int16."""
_WITH_INT8_WEIGHTS = {
    "LSTM": 4,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 3,
    "RNN": 3,
    "UNIDIRECTIONAL_SEQUENCE_RNN": 3,
}
_PER_CHANNEL_HYBRIDS = {"CONV_2D": 5, "FULLY_CONNECTED": 12, "DEQUANTIZE": 5}
_IN_BLOCKS = {"FULLY_CONNECTED": 12, "EMBEDDING_LOOKUP": 4}


def set_versions(tree: Any) -> None:
    """Each version of an operator has an entry of its own. None is lowered."""
    codes, places = tree.operatorCodes, {}
    operators = [(graph, operator) for graph in tree.subgraphs for operator in graph.operators]
    needed = [_needed(operator_name(tree, x), x, graph.tensors) for graph, x in operators]
    tree.operatorCodes = []
    for (_, operator), version in zip(operators, needed, strict=True):
        code = copy.copy(codes[operator.opcodeIndex])
        code.version = max(code.version, version)
        key = code.builtinCode, code.customCode, code.version
        if key not in places:
            places[key] = len(tree.operatorCodes)
            tree.operatorCodes.append(code)
        operator.opcodeIndex = places[key]


def _needed(name: str, operator: Any, tensors: Any) -> int:
    given = [tensors[index] for index in operator.inputs if index >= 0]
    types, options = {x.type for x in given if has_scale(x)}, operator.builtinOptions
    if name == "QUANTIZE":
        return 2 if tensors[operator.outputs[0]].type == Type.INT16 else 1
    if name in _IN_BLOCKS and any(map(blocks_of, given)):
        return _IN_BLOCKS[name]
    if name in _WITH_INT8_WEIGHTS:
        return _WITH_INT8_WEIGHTS[name] if Type.INT8 in types else 1
    if name in _PER_CHANNEL_HYBRIDS and Type.INT8 in types:
        gives_floats = tensors[operator.outputs[0]].type == Type.FLOAT32
        if gives_floats and any(len(x.quantization.scale) > 1 for x in given if has_scale(x)):
            return _PER_CHANNEL_HYBRIDS[name]
    narrow, wide = _BY_TYPE.get(name, (1, 1))
    found = [wide if Type.INT16 in types else narrow if Type.INT8 in types else 1]
    if name == "FULLY_CONNECTED":
        found += [5 * getattr(options, "keepNumDims", False), 6 * (len(operator.inputs) == 2)]
    elif name == "TRANSPOSE_CONV":
        found.append(3 * (len(given) == 4))
    elif name in ("ABS", "GELU", "RELU", "UNPACK") and Type.UINT8 in types:
        found.append(2)
    elif name == "MUL" and Type.INT8 in types and all(map(has_scale, given)):
        first, second, result = (
            float(x.quantization.scale[0]) for x in (*given, tensors[operator.outputs[0]])
        )
        found.append(3 * (first * second >= result))
    elif name == "EMBEDDING_LOOKUP" and has_scale(given[1]):
        found.append(4 if len(given[1].quantization.scale) > 1 else 1)
    return int(max(found))
