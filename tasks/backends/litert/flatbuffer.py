"""Parse and serialise .tflite and .circle files as mutable object trees."""

import struct
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from calispan.tasks.schemes.format import Grid
from calispan.tasks.support.errors import CalispanError

FORMATS = {b"TFL3": "tflite", b"CIR0": "circle"}

Op = schema.BuiltinOperator
Type = schema.TensorType
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name.lower())
    for name, code in vars(Type).items()
    if name.isupper() and name.lower() in np.sctypeDict and np.dtype(name.lower()).isbuiltin == 1
}
_CIRCLE_OPERATORS = {
    -2: "INSTANCE_NORM",
    -3: "BCQ_FULLY_CONNECTED",
    -4: "BCQ_GATHER",
    -5: "GRU",
    -6: "RMS_NORM",
    -7: "ROPE",
    -8: "RUN_MODEL",
    -9: "ATTENTION",
}
_OPERATOR_NAMES = {code: name for name, code in vars(Op).items() if name.isupper()}
_EXTENDED_CODE = 127


def schema_class(content: bytes, name: str) -> Any:
    """A class of the schema that `content` is written in, such as Model or TensorT."""
    if content[4:8] == b"TFL3":
        return getattr(schema, name)
    from circle_schema.v0_10 import circle

    return getattr(getattr(circle, name.removesuffix("T")), name)


def parse(content: bytes, label: str) -> Any:
    """The model's tree, with no list left as None and every opcode in `builtinCode`."""
    if content[4:8] not in FORMATS:
        raise CalispanError(f"{label}: not a model. Give a .tflite, .circle or .onnx file.")
    try:
        tree = schema_class(content, "ModelT").InitFromPackedBuf(content, 0)
        _normalise(tree, content)
    except (struct.error, ValueError, TypeError, IndexError, AttributeError) as error:
        raise CalispanError(
            f"{label}: a damaged or cut-off model ({error}). Copy or export it again."
        ) from error
    return tree


def _normalise(tree: Any, content: bytes) -> None:
    tree.buffers = tree.buffers or [schema.BufferT()]
    tree.operatorCodes = tree.operatorCodes or []
    for buffer in tree.buffers:
        if buffer.offset > 1:  # The data follows the flatbuffer, so it would not survive a repack.
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    for code in tree.operatorCodes:
        old = code.deprecatedBuiltinCode
        if content[4:8] == b"TFL3":
            code.builtinCode = max(code.builtinCode, old)
        elif old != _EXTENDED_CODE:  # LiteRT's rule would run circle's negative codes as ADD.
            code.builtinCode = old
    if not tree.subgraphs:
        raise ValueError("it has no graph")
    if any(each.subgraphIndex >= len(tree.subgraphs) for each in tree.signatureDefs or ()):
        raise IndexError("a signature's subgraph is missing")
    for graph in tree.subgraphs:
        graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
        for node in (graph, *graph.operators):
            node.inputs, node.outputs = ints(node.inputs), ints(node.outputs)
            if not all(-1 <= index < len(graph.tensors) for index in node.inputs + node.outputs):
                raise IndexError("a tensor is missing")
        if any(op.opcodeIndex >= len(tree.operatorCodes) for op in graph.operators):
            raise IndexError("an operator code is missing")
        for operator in graph.operators:
            if hasattr(
                operator.builtinOptions, "adjointLhs"
            ):  # Circle's names for the same fields.
                operator.builtinOptions = schema.BatchMatMulOptionsT(
                    *vars(operator.builtinOptions).values()
                )
        for tensor in graph.tensors:
            tensor.shape = ints(tensor.shape)
            if tensor.buffer >= len(tree.buffers):
                raise IndexError("a buffer is missing")


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """The schema asks for 16-byte alignment, which the generated Python code leaves out."""

    def Pack(self, builder: Any) -> Any:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)


class _Builder(flatbuffers.Builder):  # type: ignore[misc]
    """Stores equal zero points once. A layer has 16 bytes of them for each channel."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._zeros: dict[int, int] = {}

    def CreateNumpyVector(self, values: NDArray[Any]) -> Any:
        if values.dtype != np.int64 or values.any():
            return super().CreateNumpyVector(values)
        if len(values) not in self._zeros:
            self._zeros[len(values)] = super().CreateNumpyVector(values)
        return self._zeros[len(values)]


def serialise(tree: Any, identifier: bytes = b"TFL3") -> bytes:
    tree.version = 3 if identifier == b"TFL3" else 0
    for code in tree.operatorCodes:
        code.deprecatedBuiltinCode = min(code.builtinCode, _EXTENDED_CODE)
    tree.buffers = [_AlignedBuffer(data=buffer.data) for buffer in tree.buffers]
    weights = sum(len(buffer.data) for buffer in tree.buffers if buffer.data is not None)
    builder = _Builder(weights + 2**20)
    builder.Finish(tree.Pack(builder), identifier)
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def name_uniquely(tree: Any) -> None:
    """Rename the tensors that have no name, or that of an earlier one."""
    taken: set[bytes] = set()
    for tensor in (tensor for graph in tree.subgraphs for tensor in graph.tensors):
        if not tensor.name or tensor.name in taken:
            tensor.name = b"%s_calispan_%d" % (tensor.name or b"tensor", len(taken))
        taken.add(tensor.name)


def ints(vector: Any) -> list[int]:
    return [] if vector is None else [int(value) for value in vector]


def opcode(tree: Any, operator: Any) -> int:
    return int(tree.operatorCodes[operator.opcodeIndex].builtinCode)


def operator_name(tree: Any, operator: Any) -> str:
    code = opcode(tree, operator)
    if code == Op.CUSTOM:
        return text(tree.operatorCodes[operator.opcodeIndex].customCode) or "CUSTOM"
    return _CIRCLE_OPERATORS.get(code) or _OPERATOR_NAMES.get(code, f"OPCODE_{code}")


def text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def constant_value(tree: Any, tensor: Any) -> NDArray[Any] | None:
    """A dense constant's values, or None for any other tensor."""
    data = tree.buffers[tensor.buffer].data
    if data is None or not len(data) or tensor.sparsity or tensor.type not in DTYPES:
        return None
    return np.frombuffer(data, DTYPES[tensor.type]).reshape(tensor.shape)


def has_scale(tensor: Any) -> bool:
    scale = tensor.quantization and tensor.quantization.scale
    return scale is not None and len(scale) > 0


def blocks_of(tensor: Any) -> Any:
    """Its BlockwiseQuantization, which names the tensors of its scales and zero points, or None."""
    details = tensor.quantization and tensor.quantization.details
    return details if getattr(details, "blockSize", 0) else None


def grid_of(tensor: Any) -> Grid | None:
    """An integer activation's, or None for any other tensor."""
    if tensor.type not in (Type.INT8, Type.UINT8, Type.INT16) or not has_scale(tensor):
        return None
    zeros = ints(tensor.quantization.zeroPoint) or [0]
    return Grid(DTYPES[tensor.type].name, float(tensor.quantization.scale[0]), zeros[0])


def signature_names(tree: Any) -> list[list[str]]:
    """For each signature, the names of its input and then its output tensors."""
    return [
        [
            text(tree.subgraphs[signature.subgraphIndex].tensors[end.tensorIndex].name)
            for end in (*(signature.inputs or ()), *(signature.outputs or ()))
        ]
        for signature in tree.signatureDefs or ()
    ]


def is_constant(tree: Any, tensor: Any) -> bool:
    data = tree.buffers[tensor.buffer].data
    return (data is not None and len(data) > 0) or bool(getattr(tensor, "externalBuffer", 0))
