"""A .tflite or .circle model as a Graph."""

from typing import Any

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.flatbuffer import DTYPES, constant_value, operator_name, text
from calispan.tasks.core.graph import Graph, Kind, Layer, Operator, TensorType
from calispan.tasks.core.model import Loaded

_NAMES = {
    Kind.CONVOLUTION: "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D CONV_3D_TRANSPOSE",
    Kind.PRODUCT: "FULLY_CONNECTED BATCH_MATMUL",
    Kind.LOOKUP: "GATHER EMBEDDING_LOOKUP",
    Kind.NORM: "INSTANCE_NORM RMS_NORM",
    Kind.ADD: "ADD",
    Kind.MULTIPLY: "MUL",
    Kind.SELECT: "SELECT SELECT_V2",
    Kind.FILL: "FILL",
    Kind.SOFTMAX: "SOFTMAX LOG_SOFTMAX",
    Kind.SIGMOID: "LOGISTIC",
    Kind.RECTIFIER: "RELU RELU6",
    Kind.MEASURE: "SHAPE RANK",
    Kind.CAST: "CAST",
    Kind.RESHAPE: "RESHAPE SQUEEZE EXPAND_DIMS",
    Kind.TRANSPOSE: "TRANSPOSE",
    Kind.SLICE: "SLICE STRIDED_SLICE",
    Kind.EXPAND: "BROADCAST_TO",
    Kind.CONCAT: "CONCATENATION PACK",
}
_CONTROLS = {
    "RANGE": (0, 1, 2),
    "POW": (1,),
    "ONE_HOT": (2, 3),
    "NON_MAX_SUPPRESSION_V4": (3, 4),
    "NON_MAX_SUPPRESSION_V5": (3, 4, 5),
}
_LAYERS = {
    "CONV_2D": Layer(0, 1, weight_axis=0, bias=2),
    "DEPTHWISE_CONV_2D": Layer(0, 1, weight_axis=3, bias=2),
    "FULLY_CONNECTED": Layer(0, 1, weight_axis=0, bias=2),
    "TRANSPOSE_CONV": Layer(2, 1, weight_axis=0, bias=3),
    "CONV_3D": Layer(0, 1, weight_axis=4, bias=2),
    "CONV_3D_TRANSPOSE": Layer(2, 1, weight_axis=3, bias=3),
    "GATHER": Layer(1, 0),
    **dict.fromkeys(("EMBEDDING_LOOKUP", "INSTANCE_NORM", "RMS_NORM"), Layer(0, 1)),
}
_SPREADING = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def read_graph(loaded: Loaded) -> Graph:
    tree = flatbuffer.parse(loaded.content, loaded.model.label)
    flatbuffer.name_uniquely(tree)
    main = tree.subgraphs[0]

    def names(indices: list[int]) -> tuple[str, ...]:
        return tuple(text(main.tensors[index].name) if index >= 0 else "" for index in indices)

    def operator(stored: Any) -> Operator:
        op_type = operator_name(tree, stored)
        kind, permutation = _KINDS.get(op_type, Kind.OTHER), None
        if kind is Kind.TRANSPOSE:
            order = constant_value(tree, main.tensors[stored.inputs[1]])
            permutation = None if order is None else tuple((order % max(1, order.size)).tolist())
        layouts = _layouts(op_type, stored, main)
        return Operator(
            op_type,
            kind,
            names(stored.inputs),
            names(stored.outputs),
            layouts,
            permutation,
            axis=getattr(stored.builtinOptions, "axis", 0),
            controls=_CONTROLS.get(op_type, ()),
            spreads=op_type in _SPREADING,
        )

    values = ((text(tensor.name), constant_value(tree, tensor)) for tensor in main.tensors)
    return Graph(
        inputs=names(main.inputs),
        outputs=names(main.outputs),
        operators=tuple(map(operator, main.operators)),
        types={text(tensor.name): _type(tensor) for tensor in main.tensors},
        constants={name: value for name, value in values if value is not None},
    )


def _type(tensor: Any) -> TensorType:
    declared = flatbuffer.ints(tensor.shapeSignature) or tensor.shape
    dtype = DTYPES[tensor.type].name if tensor.type in DTYPES else ""
    return TensorType(dtype, tuple(None if length < 0 else length for length in declared))


def _layouts(op_type: str, stored: Any, main: Any) -> tuple[Layer, ...]:
    if op_type == "BATCH_MATMUL":
        left, right = (getattr(stored.builtinOptions, name, False) for name in ("adjX", "adjY"))
        return (
            Layer(0, 1, -2 if left else -1, -1, -2 if right else -1),
            Layer(1, 0, -1 if right else -2, -2, -1 if left else -2),
        )
    if op_type == "INSTANCE_NORM" and len(main.tensors[stored.inputs[0]].shape) == 3:
        return (Layer(0, 1, 1, 1),)  # ONE puts channels before the length.
    return (_LAYERS[op_type],) if op_type in _LAYERS else ()
