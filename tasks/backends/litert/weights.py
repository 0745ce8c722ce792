"""Turn weights, however they are stored, into plain constants."""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import DTYPES, Op, Type, ints, is_constant, opcode
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.format import along
from calispan.tasks.storage.paths import read_range
from calispan.tasks.support.errors import CalispanError, file_errors

_CIRCLE_UINT4, _SHUFFLED_16X1 = -1, 127
# Each type's bits, and whether it is signed. The first value is in a byte's lowest bits.
_PACKED = {Type.INT4: (4, True), Type.INT2: (2, True), Type.UINT4: (4, False)}
_PACKED[_CIRCLE_UINT4] = _PACKED[Type.UINT4]
_GGML = {
    -2: np.dtype([("scale", "<f2"), ("nibbles", "u1", 16)]),
    -3: np.dtype([("scale", "<f2"), ("least", "<f2"), ("nibbles", "u1", 16)]),
    -4: np.dtype([("scale", "<f2"), ("steps", "i1", 32)]),
    -5: np.dtype([("scale", "<f2"), ("sum", "<f2"), ("steps", "i1", 32)]),
}
CIRCLE_TYPES = (_CIRCLE_UINT4, *_GGML)


def load_tree(loaded: ModelFiles) -> Any:
    """With the weights that lie in other files."""
    model = loaded.model
    tree = flatbuffer.parse(loaded.content, model.label)
    if buffers := {each.id: each for each in getattr(tree, "externalBuffers", None) or ()}:
        for tensor in (t for graph in tree.subgraphs for t in graph.tensors if t.externalBuffer):
            stored = buffers[tensor.externalBuffer]
            path = model.path.parent / flatbuffer.text(tree.externalBufferGroups[stored.group].name)
            with file_errors(path):
                data = np.frombuffer(read_range(path, stored.offset, stored.length), np.uint8)
            if stored.packing or len(data) < stored.length:
                problem = "packed for one kernel" if stored.packing else "cut off"
                raise CalispanError(f"{path}: its weights are {problem}. Export the model again.")
            tensor.buffer, tensor.externalBuffer = len(tree.buffers), 0
            tree.buffers.append(schema.BufferT(data=data))
        tree.externalBuffers = tree.externalBufferGroups = None
    return tree


def unpack_weights(tree: Any, keep_integers: bool = False) -> None:
    """An operator that only unpacks a constant gives way to its result.

    A float operator with integer weights would round its input too, unless they become floats.
    """
    for number, graph in enumerate(tree.subgraphs):
        editor, floats = GraphEditor(tree, number), {}
        for index, tensor in enumerate(graph.tensors):
            if tensor.sparsity and is_constant(tree, tensor):
                editor.fill(index, _densified(tree, tensor))
                tensor.sparsity = None
        for operator in editor.take_operators():
            if _folded(editor, operator):
                continue
            graph.operators.append(operator)
            if not any(graph.tensors[i].type == Type.FLOAT32 for i in operator.outputs if i >= 0):
                continue
            for position, index in enumerate(operator.inputs):
                tensor = graph.tensors[index]
                if index >= 0 and _stands_for_floats(tree, tensor, keep_integers):
                    if index not in floats:
                        floats[index] = editor.constant(as_floats(editor, tensor))
                        graph.tensors[-1].name, tensor.name = tensor.name, None
                    operator.inputs[position] = floats[index]
            _unshuffle(editor, operator)
        for tensor in graph.tensors:
            if tensor.type in CIRCLE_TYPES and is_constant(tree, tensor):  # Nothing reads it now.
                vars(tensor).update(vars(schema.TensorT(shape=[0])))


def _folded(editor: GraphEditor, operator: Any) -> bool:
    code, tensors = opcode(editor.tree, operator), editor.graph.tensors
    if code not in (Op.DEQUANTIZE, Op.DENSIFY):
        return False
    source, result = tensors[operator.inputs[0]], tensors[operator.outputs[0]]
    if not is_constant(editor.tree, source):
        return False
    if code == Op.DENSIFY:
        result.buffer = source.buffer
    else:
        editor.fill(operator.outputs[0], as_floats(editor, source).astype(DTYPES[result.type]))
    result.shape = list(source.shape)
    return True


def _stands_for_floats(tree: Any, tensor: Any, keep_integers: bool) -> bool:
    if tensor.type in (Type.FLOAT32, Type.FLOAT16) or not is_constant(tree, tensor):
        return False
    scaled = flatbuffer.has_scale(tensor) or flatbuffer.blocks_of(tensor)
    return tensor.type in CIRCLE_TYPES or bool(scaled and not keep_integers)


def _stored(tree: Any, tensor: Any) -> NDArray[Any]:
    """Flat."""
    data = np.frombuffer(tree.buffers[tensor.buffer].data, np.uint8)
    if tensor.type not in _PACKED:
        return data.view(DTYPES[tensor.type])
    bits, signed = _PACKED[tensor.type]
    highest_first = data[:, np.newaxis] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    values = highest_first.view(np.int8 if signed else np.uint8) >> (8 - bits)
    return np.asarray(values.ravel()[: math.prod(tensor.shape)])


def as_floats(editor: GraphEditor, tensor: Any) -> NDArray[np.float32]:
    tree, shape = editor.tree, tensor.shape
    if tensor.type in _GGML:
        return _from_ggml(
            np.frombuffer(tree.buffers[tensor.buffer].data, _GGML[tensor.type]), shape
        )
    values, parameters = _stored(tree, tensor).astype(np.float32), tensor.quantization
    if blocks := flatbuffer.blocks_of(tensor):
        scales, zeros = (
            _stored(tree, editor.graph.tensors[index]).astype(np.float32)[:, np.newaxis]
            if index >= 0 and is_constant(tree, editor.graph.tensors[index])
            else np.float32(0)
            for index in (blocks.scales, blocks.zeroPoints or -1)
        )
        values = (values.reshape(-1, blocks.blockSize) - zeros) * scales
    elif tensor.type != Type.FLOAT16 and flatbuffer.has_scale(tensor):
        axis = parameters.quantizedDimension if len(shape) > 1 else 0
        scales, zeros = (
            along(np.array(x, np.float32), axis if len(x) > 1 else None, len(shape))
            for x in (parameters.scale, ints(parameters.zeroPoint) or [0])
        )
        values = (values.reshape(shape) - zeros) * scales
    return values.reshape(shape)


def _from_ggml(blocks: NDArray[Any], shape: list[int]) -> NDArray[np.float32]:
    """Each block holds 32 values. With 4 bits, the low halves of its bytes come first."""
    fields = blocks.dtype.names or ()
    scales = blocks["scale"].astype(np.float32)[:, np.newaxis]
    if "steps" in fields:
        values = blocks["steps"] * scales
    else:
        steps = np.hstack([blocks["nibbles"] & 15, blocks["nibbles"] >> 4]).astype(np.float32)
        least = blocks["least"][:, np.newaxis] if "least" in fields else -8 * scales
        values = steps * scales + least
    return np.asarray(values, np.float32).reshape(shape)


def _densified(tree: Any, tensor: Any) -> NDArray[Any]:
    """The file lists the axes, and then those of any blocks, each in full or by its indices."""
    sparsity, shape = tensor.sparsity, tensor.shape
    places = np.zeros((1, 0), int)  # One row for each stored value, and a column for each level.
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            counts = np.full(len(places), level.denseSize)
            indices = np.tile(np.arange(level.denseSize), len(places))
        else:
            counts = np.diff(ints(level.arraySegments.values))
            indices = np.array(ints(level.arrayIndices.values), int)
        places = np.column_stack([places.repeat(counts, axis=0), indices])
    order = ints(sparsity.traversalOrder)
    coordinates = [places[:, order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(ints(sparsity.blockMap), len(shape)):
        size = sparsity.dimMetadata[order.index(block)].denseSize
        coordinates[axis] = coordinates[axis] * size + places[:, order.index(block)]
    values = _stored(tree, tensor)
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coordinates)] = values
    return dense


def _unshuffle(editor: GraphEditor, operator: Any) -> None:
    """ONE can store a matrix in bands of 16 rows, column by column."""
    if getattr(operator.builtinOptions, "weightsFormat", 0) == _SHUFFLED_16X1:
        tensor = editor.graph.tensors[operator.inputs[1]]
        bands = _stored(editor.tree, tensor).reshape(-1, tensor.shape[1], 16)
        operator.inputs[1] = editor.constant(bands.swapaxes(1, 2).reshape(tensor.shape))
        operator.builtinOptions.weightsFormat = 0
