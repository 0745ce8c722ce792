"""The Packer for .tflite, which writes the forms that XNNPACK takes.

Those are 4 bits with no zero points in blocks that divide a row, and 8 bits with a scale for each.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.cutting import LiteRtCutter
from calispan.tasks.backends.litert.cutting import open_part as open_part
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.flatbuffer import Op, Type, ints, opcode, text
from calispan.tasks.backends.litert.preparing import finished
from calispan.tasks.backends.litert.versions import set_versions
from calispan.tasks.backends.litert.weights import load_tree
from calispan.tasks.backends.protocol import Cutter, Rounded
from calispan.tasks.graph.matrices import Matrix
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.blocks import BlockFormat

BLOCK_SIZES: tuple[int, ...] = (32, 64, 128, 256)
SHARES_PARTS = False


def block_format(matrix: Matrix, bits: int, block: int) -> BlockFormat:
    block = math.gcd(block, matrix.shape[1])
    if bits < 8 and block in BLOCK_SIZES and matrix.suits_float16:
        return BlockFormat(bits, block, False, "bfloat16")
    return BlockFormat(8, matrix.shape[1], False, "float32")


def open_cutter(files: ModelFiles) -> Cutter:
    return LiteRtCutter(files)


def packed(
    files: ModelFiles, rounded: Iterable[Rounded], scratch: Path, rounds_inputs: bool
) -> bytes:
    """XNNPACK's kernels always round their inputs."""
    flatbuffer.name_uniquely(tree := load_tree(files))
    editors, weights = GraphEditor.of_all(tree), {}
    for each in rounded:
        for reader in each[0].readers:
            weights[reader.name] = _stored(editors[reader.subgraph], each)
    for editor in editors:
        for operator in editor.take_operators():
            name = text(editor.graph.tensors[operator.outputs[0]].name) if operator.outputs else ""
            if name in weights and opcode(tree, operator) == Op.GATHER:
                _look_up(editor, operator, weights[name])
                continue
            editor.graph.operators.append(operator)
            if name in weights:
                operator.inputs[1] = weights[name]
            if name in weights and opcode(tree, operator) == Op.FULLY_CONNECTED:
                editor.set_options(
                    operator, operator.builtinOptions or schema.FullyConnectedOptionsT()
                )
                operator.builtinOptions.asymmetricQuantizeInputs = True
        editor.drop_unread_operators()
    editors[0].share_equal_buffers()
    set_versions(tree)
    return finished(tree, files)


def _stored(editor: GraphEditor, rounded: Rounded) -> int:
    matrix, form, weight = rounded
    index = editor.tensor(matrix.shape, Type.INT8 if form.bits == 8 else Type.INT4)
    editor.fill(index, weight.steps ^ np.uint8(0x80 if form.bits == 8 else 0x88))  # To signed.
    if form.bits == 8:
        editor.set_scales(index, weight.scales)
        return index
    scales = editor.constant(weight.scales, np.float16)
    editor.graph.tensors[index].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, form.block),
    )
    return index


def _look_up(editor: GraphEditor, gather: Any, table: int) -> None:
    """Only EMBEDDING_LOOKUP gives floats from integers, and it takes a flat list of int32."""
    tensors, places = editor.graph.tensors, gather.inputs[1]
    shape, result = list(tensors[places].shape), tensors[gather.outputs[0]]
    if tensors[places].type != Type.INT32:
        places, given = editor.twin(places, "int32"), places
        editor.operator(Op.CAST, [given], [places])
    flat = editor.tensor([math.prod(shape)], Type.INT32)
    editor.operator(Op.RESHAPE, [places, editor.constant([-1], np.int32)], [flat])
    rows = editor.apply(Op.EMBEDDING_LOOKUP, [flat, table], [math.prod(shape), result.shape[-1]])
    declared = ints(result.shapeSignature) or result.shape
    wanted = editor.constant(declared, np.int32)
    if declared.count(-1) > 1:
        own, wanted = (editor.tensor([count], Type.INT32) for count in (len(shape), len(declared)))
        editor.operator(Op.SHAPE, [places], [own], schema.ShapeOptionsT(Type.INT32))
        width = editor.constant(declared[-1:], np.int32)
        editor.operator(Op.CONCATENATION, [own, width], [wanted], schema.ConcatenationOptionsT())
    editor.operator(Op.RESHAPE, [rows, wanted], gather.outputs)
