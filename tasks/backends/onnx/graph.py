"""An ONNX model as a Graph."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.ir_models import infer_shapes, names_by_key, read_model
from calispan.tasks.backends.onnx.layout import is_call
from calispan.tasks.graph import Graph, Kind, Layer, Operator, Scope, TensorType, Window
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.lazy import Lazy

_NAMES = {
    Kind.CONVOLUTION: "Conv ConvTranspose",
    Kind.PRODUCT: "MatMul Gemm",
    Kind.ATTENTION: "Attention com.microsoft.MultiHeadAttention com.microsoft.GroupQueryAttention",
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
    Kind.SLOPED: "LeakyRelu PRelu",
    Kind.POOL: "MaxPool AveragePool GlobalAveragePool GlobalMaxPool Resize",
    Kind.MEAN: "ReduceMean",
    Kind.PAD: "Pad",
    Kind.MEASURE: "Shape Size",
    Kind.CAST: "Cast Identity",
    Kind.RESHAPE: "Reshape Flatten Squeeze Unsqueeze",
    Kind.TRANSPOSE: "Transpose",
    Kind.SLICE: "Slice",
    Kind.EXPAND: "Expand",
    Kind.CONCAT: "Concat",
    Kind.RECURRENT: "LSTM GRU RNN",
    Kind.CALL: "If Loop Scan SequenceMap",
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


def read_graph(loaded: ModelFiles) -> Graph:
    return graph_of(read_model(loaded), loaded.model)


def graph_of(model: ir.Model, described: Model) -> Graph:
    """This fills in the shapes of `model`."""
    names = names_by_key(model)
    keyed = {tensor.key: names[tensor.key] for tensor in described.tensors}
    infer_shapes(model)
    scopes: dict[int, Scope] = {}
    values: list[ir.Value] = []

    def operators(graph: ir.Graph) -> Iterator[Operator]:
        number, inputs = len(scopes), (x for x in graph.inputs if not x.is_initializer())
        scopes[number] = Scope(
            tuple(map(_name, inputs)), tuple(map(_name, graph.outputs)), not number
        )
        values.extend((*graph.inputs, *graph.initializers.values()))
        for node in graph:
            values.extend(node.outputs)
            observed = is_call(node.domain, node.op_type, model.opset_imports.get("", 0))
            inner = subgraphs_of(node) if observed else []
            for each in inner:
                yield from operators(each)
            results = [x for each in inner for x in each.outputs] if inner else _captured(node)
            yield _operator(node, results, number)

    found = tuple(operators(model.graph))
    types = {_name(value): _type(value) for value in values}
    for tensor in described.tensors:  # These include what only ONNX Runtime can type.
        if (name := keyed[tensor.key]) in types:
            types[name] = types[name]._replace(dtype=tensor.dtype)
    constants: dict[str, Callable[[], NDArray[Any]]] = {}
    for value in values:
        if (stored := ir.convenience.get_const_tensor(value)) is not None:
            constants[_name(value)] = stored.numpy
            types[_name(value)] = TensorType(_dtype(stored.dtype), tuple(stored.shape.numpy()))
    for node in model.graph.all_nodes():
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            constants[_fill_name(node)] = partial(np.zeros, 1) if fill is None else fill.numpy
            types[_fill_name(node)] = _type(node.outputs[0])._replace(shape=(1,))
    return Graph(scopes, found, types, Lazy(constants, keep=False), keyed)


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """In the order of their numbers."""
    attributes = (node.attributes[name] for name in sorted(node.attributes, reverse=True))
    return [x.as_graph() for x in attributes if x.type == ir.AttributeType.GRAPH]


def _operator(node: ir.Node, also_read: Iterable[ir.Value], subgraph: int) -> Operator:
    kind = _KINDS.get(f"{node.domain}.{node.op_type}".lstrip("."), Kind.OTHER)
    inputs = [*map(_name, node.inputs), *dict.fromkeys(map(_name, also_read))]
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
        axis=node.attributes.get_int("axis", 0) if kind in (Kind.CONCAT, Kind.LOOKUP) else 1,
        axes=_setting(node, "axes", 1) if kind is Kind.MEAN else None,
        pads=zero_pads(node) if kind is Kind.PAD else None,
        window=_window(node) if node.op_type == "Conv" else None,
        controls=_CONTROLS.get(node.op_type, ()),
        alias=node.name or "",
        spreads=node.op_type == "ConvTranspose",
        subgraph=subgraph,
        epsilon=node.attributes.get_float("epsilon", 1e-5) if kind is Kind.NORM else 0,
    )


def _layouts(node: ir.Node, kind: Kind) -> tuple[Layer, ...]:
    if kind is Kind.PRODUCT:
        left, right = (node.attributes.get_int(name) for name in ("transA", "transB"))
        bias = 2 if node.op_type == "Gemm" else None
        plain = not left and all(node.attributes.get_float(x, 1.0) == 1 for x in ("alpha", "beta"))
        inputs = (-1 if right else -2) if plain else None
        return (
            Layer(0, 1, -2 if left else -1, -1, -2 if right else -1, bias, inputs),
            Layer(1, 0, -1 if right else -2, -2, -1 if left else -2),
        )
    if kind is Kind.CONVOLUTION:
        return (Layer(0, 1, 1, 1, 0, 2, 1) if node.op_type == "Conv" else Layer(0, 1, 1, 1, 1, 2),)
    if kind is Kind.LOOKUP:
        return (Layer(1, 0),)
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        return (Layer(0, 1),)
    return (Layer(0, 1, 1, 1),) if kind is Kind.NORM else ()


def _setting(node: ir.Node, name: str, position: int) -> tuple[Any, ...] | None:
    """Numbers that are an attribute in early operator sets, and a constant input in later ones."""
    if name in node.attributes:
        return tuple(np.ravel(node.attributes[name].value).tolist())
    value = node.inputs[position] if position < len(node.inputs) else None
    stored = None if value is None else ir.convenience.get_const_tensor(value)
    return None if stored is None else tuple(stored.numpy().ravel().tolist())


def zero_pads(node: ir.Node) -> tuple[tuple[int, int], ...] | None:
    pads, filled = _setting(node, "pads", 1), "value" in node.attributes or any(node.inputs[2:3])
    if (
        not pads
        or any(node.inputs[3:])
        or node.attributes.get_string("mode", "constant") != "constant"
    ):
        return None
    if filled and _setting(node, "value", 2) != (0,):
        return None
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _window(node: ir.Node) -> Window | None:
    weights, padding = node.inputs[1], node.attributes.get_string("auto_pad", "NOTSET")
    if weights is None or weights.shape is None or padding == "SAME_LOWER":
        return None
    rank = len(weights.shape) - 2
    strides, dilations = (
        tuple(node.attributes.get_ints(x) or (1,) * rank) for x in ("strides", "dilations")
    )
    pads = tuple(node.attributes.get_ints("pads") or (0, 0) * rank)
    return Window(strides, dilations, None if padding == "SAME_UPPER" else pads)


def _captured(node: ir.Node) -> Iterator[ir.Value]:
    """The outer tensors that the node's subgraphs read."""
    inner = (each for graph in subgraphs_of(node) for each in graph.all_nodes())
    return (x for each in inner for x in each.inputs if x is not None and x.graph is node.graph)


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
