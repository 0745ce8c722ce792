"""A .tflite or .circle model as a Graph."""

from collections.abc import Iterator
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.describe import observed_tensors
from calispan.tasks.backends.litert.flatbuffer import DTYPES, constant_value, operator_name, text
from calispan.tasks.backends.litert.subgraphs import (
    called,
    entries,
    is_replayable,
    observed_subgraphs,
)
from calispan.tasks.backends.litert.weights import load_tree
from calispan.tasks.graph import Graph, Kind, Layer, Operator, Scope, TensorType, Window
from calispan.tasks.models.files import ModelFiles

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
    Kind.SLOPED: "LEAKY_RELU PRELU",
    Kind.POOL: "MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    Kind.MEAN: "MEAN",
    Kind.PAD: "PAD",
    Kind.MEASURE: "SHAPE RANK",
    Kind.CAST: "CAST",
    Kind.RESHAPE: "RESHAPE SQUEEZE EXPAND_DIMS",
    Kind.TRANSPOSE: "TRANSPOSE",
    Kind.SLICE: "SLICE STRIDED_SLICE",
    Kind.EXPAND: "BROADCAST_TO",
    Kind.CONCAT: "CONCATENATION PACK",
    Kind.RECURRENT: "LSTM RNN GRU UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN",
    Kind.CALL: "IF WHILE STABLEHLO_WHILE STABLEHLO_CASE STABLEHLO_COMPOSITE",
}
_CONTROLS = {
    "RANGE": (0, 1, 2),
    "POW": (1,),
    "ONE_HOT": (2, 3),
    "NON_MAX_SUPPRESSION_V4": (3, 4),
    "NON_MAX_SUPPRESSION_V5": (3, 4, 5),
}
LAYERS = {
    "CONV_2D": Layer(0, 1, weight_axis=0, bias=2, weight_input_axis=3),
    "DEPTHWISE_CONV_2D": Layer(0, 1, weight_axis=3, bias=2, weight_input_axis=0),
    "FULLY_CONNECTED": Layer(0, 1, weight_axis=0, bias=2, weight_input_axis=1),
    "TRANSPOSE_CONV": Layer(2, 1, weight_axis=0, bias=3),
    "CONV_3D": Layer(0, 1, weight_axis=4, bias=2),
    "CONV_3D_TRANSPOSE": Layer(2, 1, weight_axis=3, bias=3),
    "GATHER": Layer(1, 0),
    **dict.fromkeys(("EMBEDDING_LOOKUP", "INSTANCE_NORM", "RMS_NORM"), Layer(0, 1)),
}
_SCALABLE = (schema.ActivationFunctionType.NONE, schema.ActivationFunctionType.RELU)
_SPREADING = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def read_graph(loaded: ModelFiles) -> Graph:
    return graph_of(load_tree(loaded))


def graph_of(tree: Any) -> Graph:
    flatbuffer.name_uniquely(tree)
    graphs = {number: tree.subgraphs[number] for number in observed_subgraphs(tree)}
    scopes = {
        number: Scope(_names(x, x.inputs), _names(x, x.outputs), number in entries(tree))
        for number, x in graphs.items()
    }
    waiting = set(graphs)

    def operators(number: int) -> Iterator[Operator]:
        if number in waiting:
            waiting.remove(number)
            for stored in graphs[number].operators:
                inner = called(stored) if is_replayable(tree, stored) else []
                for callee in inner:
                    yield from operators(callee)
                results = tuple(name for callee in inner for name in scopes[callee].outputs)
                yield _operator(tree, number, stored, results)

    tensors = [tensor for graph in graphs.values() for tensor in graph.tensors]
    values = ((text(tensor.name), constant_value(tree, tensor)) for tensor in tensors)
    return Graph(
        scopes=scopes,
        operators=tuple(operator for entry in entries(tree) for operator in operators(entry)),
        types={text(tensor.name): _type(tensor) for tensor in tensors},
        constants={name: value for name, value in values if value is not None},
        keyed={tensor.key: tensor.name for tensor, _ in observed_tensors(tree)},
    )


def _names(graph: Any, indices: list[int]) -> tuple[str, ...]:
    return tuple(text(graph.tensors[index].name) if index >= 0 else "" for index in indices)


def _operator(tree: Any, subgraph: int, stored: Any, results: tuple[str, ...]) -> Operator:
    graph, options = tree.subgraphs[subgraph], stored.builtinOptions
    op_type = operator_name(tree, stored)
    kind, setting = _KINDS.get(op_type, Kind.OTHER), None
    if kind in (Kind.TRANSPOSE, Kind.MEAN, Kind.PAD):
        setting = constant_value(tree, graph.tensors[stored.inputs[1]])
    numbers = () if setting is None else tuple(setting.ravel().tolist())
    return Operator(
        op_type,
        kind,
        _names(graph, stored.inputs) + results,
        _names(graph, stored.outputs),
        _layouts(op_type, stored, graph),
        permutation=tuple(x % len(numbers) for x in numbers) if kind is Kind.TRANSPOSE else None,
        axis=-1 if kind is Kind.POOL else getattr(options, "axis", 0),
        axes=numbers if kind is Kind.MEAN else None,
        pads=tuple(zip(numbers[::2], numbers[1::2], strict=True)) if kind is Kind.PAD else None,
        controls=_CONTROLS.get(op_type, ()),
        spreads=op_type in _SPREADING,
        window=_window(options) if op_type in ("CONV_2D", "DEPTHWISE_CONV_2D") else None,
        clamps=getattr(options, "fusedActivationFunction", 0) not in _SCALABLE,
        subgraph=subgraph,
        activates=bool(getattr(options, "fusedActivationFunction", 0)),
    )


def _window(options: Any) -> Window | None:
    if options is None:
        return None
    pads = None if options.padding == schema.Padding.SAME else (0, 0, 0, 0)
    dilations = options.dilationHFactor, options.dilationWFactor
    return Window((options.strideH, options.strideW), dilations, pads)


def _type(tensor: Any) -> TensorType:
    declared = flatbuffer.ints(tensor.shapeSignature) or tensor.shape
    dtype = DTYPES[tensor.type].name if tensor.type in DTYPES else ""
    return TensorType(dtype, tuple(None if length < 0 else length for length in declared))


def _layouts(op_type: str, stored: Any, graph: Any) -> tuple[Layer, ...]:
    if op_type == "BATCH_MATMUL":
        left, right = (getattr(stored.builtinOptions, name, False) for name in ("adjX", "adjY"))
        return (
            Layer(0, 1, -2 if left else -1, -1, -2 if right else -1),
            Layer(1, 0, -1 if right else -2, -2, -1 if left else -2),
        )
    if op_type == "INSTANCE_NORM" and len(graph.tensors[stored.inputs[0]].shape) == 3:
        return (Layer(0, 1, 1, 1),)  # ONE puts channels before the length.
    return (LAYERS[op_type],) if op_type in LAYERS else ()
