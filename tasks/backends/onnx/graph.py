"""An ONNX model as a Graph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import ShapeInferencePass
from onnx_ir.traversal import RecursiveGraphIterator

from calispan.tasks.backends.onnx.describe import parse
from calispan.tasks.core.graph import Graph, Kind, Layer, Operator, TensorType
from calispan.tasks.core.lazy import Lazy
from calispan.tasks.core.model import Loaded

_NAMES = {
    Kind.CONVOLUTION: "Conv ConvTranspose",
    Kind.PRODUCT: "MatMul Gemm",
    Kind.LOOKUP: "Gather",
    Kind.NORM: "BatchNormalization InstanceNormalization GroupNormalization "
    "LayerNormalization RMSNormalization",
    Kind.ADD: "Add",
    Kind.MULTIPLY: "Mul",
    Kind.SELECT: "Where Trilu",
    Kind.FILL: "ConstantOfShape",
    Kind.SOFTMAX: "Softmax LogSoftmax",
    Kind.SIGMOID: "Sigmoid",
    Kind.RECTIFIER: "Relu Clip",
    Kind.MEASURE: "Shape Size",
    Kind.CAST: "Cast Identity",
    Kind.RESHAPE: "Reshape Flatten Squeeze Unsqueeze",
    Kind.TRANSPOSE: "Transpose",
    Kind.SLICE: "Slice",
    Kind.EXPAND: "Expand",
    Kind.CONCAT: "Concat",
}
_CONTROLS = {
    "Resize": (1, 2),
    "Upsample": (1,),
    "Range": (0, 1, 2),
    "OneHot": (0, 1, 2),
    "NonMaxSuppression": (3, 4),
    "RoiAlign": (1,),
    "Clip": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "Dropout": (1,),
    "CastLike": (1,),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def read_model(loaded: Loaded) -> ir.Model:
    model = ir.serde.deserialize_model(parse(loaded.content, loaded.model.label))
    ir.external_data.set_base_dir(model.graph, loaded.model.path.parent)
    return model


def read_graph(loaded: Loaded) -> Graph:
    graph = ShapeInferencePass(check_type=False, strict_mode=False)(read_model(loaded)).model.graph
    values = [*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs)]
    types = {_name(value): _type(value) for value in values}
    for tensor in loaded.model.tensors:  # These include what only ONNX Runtime can type.
        types[tensor.name] = types[tensor.name]._replace(dtype=tensor.dtype)
    constants: dict[str, Callable[[], NDArray[Any]]] = {}
    for value in values:
        if (stored := ir.convenience.get_const_tensor(value)) is not None:
            constants[_name(value)] = stored.numpy
            types[_name(value)] = TensorType(_dtype(stored.dtype), tuple(stored.shape.numpy()))
    for node in graph:
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            constants[_fill_name(node)] = partial(np.zeros, 1) if fill is None else fill.numpy
            types[_fill_name(node)] = _type(node.outputs[0])._replace(shape=(1,))
    return Graph(
        inputs=tuple(spec.name for spec in loaded.model.inputs),
        outputs=loaded.model.outputs,
        operators=tuple(map(_operator, graph)),
        types=types,
        constants=Lazy(constants),
    )


def _operator(node: ir.Node) -> Operator:
    kind = Kind.OTHER if node.domain else _KINDS.get(node.op_type, Kind.OTHER)
    inputs = [*map(_name, node.inputs), *dict.fromkeys(map(_name, _captured(node)))]
    permutation = None
    if kind is Kind.FILL:
        inputs.append(_fill_name(node))
    elif kind is Kind.TRANSPOSE:
        rank = len(_type(node.outputs[0]).shape or ())
        permutation = tuple(node.attributes.get_ints("perm") or reversed(range(rank)))
    outputs = tuple(map(_name, node.outputs))
    return Operator(
        node.op_type,
        kind,
        tuple(inputs),
        outputs,
        _layouts(node, kind),
        permutation,
        axis=node.attributes.get_int("axis", 0) if kind is Kind.CONCAT else 0,
        controls=_CONTROLS.get(node.op_type, ()),
        alias=node.name or "",
        spreads=node.op_type == "ConvTranspose",
    )


def _layouts(node: ir.Node, kind: Kind) -> tuple[Layer, ...]:
    if kind is Kind.PRODUCT:
        left, right = (node.attributes.get_int(name) for name in ("transA", "transB"))
        bias = 2 if node.op_type == "Gemm" else None
        return (
            Layer(0, 1, -2 if left else -1, -1, -2 if right else -1, bias),
            Layer(1, 0, -1 if right else -2, -2, -1 if left else -2),
        )
    if kind is Kind.CONVOLUTION:
        return (Layer(0, 1, 1, 1, int(node.op_type == "ConvTranspose"), 2),)
    if kind is Kind.LOOKUP:
        return (Layer(1, 0),)
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        return (Layer(0, 1),)
    return (Layer(0, 1, 1, 1),) if kind is Kind.NORM else ()


def _captured(node: ir.Node) -> Iterator[ir.Value]:
    """The outer tensors that the node's subgraphs read."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in RecursiveGraphIterator(attribute.as_graph()):
                yield from (x for x in inner.inputs if x is not None and x.graph is node.graph)


def _fill_name(node: ir.Node) -> str:
    """The value is an attribute here, and an input in other formats."""
    return f"{_name(node.outputs[0])}/calispan_fill"


def _name(value: ir.Value | None) -> str:
    return "" if value is None else value.name or ""


def _type(value: ir.Value) -> TensorType:
    if not isinstance(value.type, ir.TensorType):
        return TensorType()
    if value.shape is None:
        return TensorType(_dtype(value.type.dtype))
    shape = tuple(x if isinstance(x, int) and x >= 0 else None for x in value.shape)
    return TensorType(_dtype(value.type.dtype), shape)


def _dtype(dtype: ir.DataType) -> str:
    return "" if dtype == ir.DataType.UNDEFINED else dtype.numpy().name
