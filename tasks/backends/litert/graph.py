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
    Kind.CAST: "CAST",
    Kind.RESHAPE: "RESHAPE SQUEEZE EXPAND_DIMS",
    Kind.TRANSPOSE: "TRANSPOSE",
    Kind.SLICE: "SLICE STRIDED_SLICE",
    Kind.EXPAND: "BROADCAST_TO",
    Kind.CONCAT: "CONCATENATION",
}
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
        layouts = _layouts(op_type, kind, stored, main)
        return Operator(
            op_type, kind, names(stored.inputs), names(stored.outputs), layouts, permutation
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


def _layouts(op_type: str, kind: Kind, stored: Any, main: Any) -> tuple[Layer, ...]:
    if op_type == "BATCH_MATMUL":
        left, right = (getattr(stored.builtinOptions, name, False) for name in ("adjX", "adjY"))
        return Layer(0, 1, -2 if left else -1, -1), Layer(1, 0, -1 if right else -2, -2)
    if op_type in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"):
        return (Layer(2, 1),)
    if op_type == "GATHER":
        return (Layer(1, 0),)
    if op_type == "INSTANCE_NORM" and len(main.tensors[stored.inputs[0]].shape) == 3:
        return (Layer(0, 1, 1, 1),)  # ONE puts channels before the length.
    weighted = kind in (Kind.CONVOLUTION, Kind.PRODUCT, Kind.LOOKUP, Kind.NORM)
    return (Layer(0, 1),) if weighted else ()
