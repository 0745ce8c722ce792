"""The Packer for .onnx, which writes ONNX Runtime's MatMulNBits and GatherBlockQuantized."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.cutting import OnnxCutter, mapped_model
from calispan.tasks.backends.onnx.cutting import open_part as open_part
from calispan.tasks.backends.onnx.external_data import ALIGNMENT
from calispan.tasks.backends.onnx.ir_models import drop_unused, infer_shapes, serialised
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.rewriting import Rewriting
from calispan.tasks.backends.protocol import Cutter, Rounded
from calispan.tasks.graph import Kind
from calispan.tasks.graph.matrices import Matrix
from calispan.tasks.models.files import ONE_USE, ModelFiles
from calispan.tasks.schemes.blocks import BlockFormat
from calispan.tasks.support.mapped import LARGE_BYTES

BLOCK_SIZES: tuple[int, ...] = (16, 32, 64, 128, 256)
SHARES_PARTS = True
_DOMAIN = "com.microsoft"
_IN_FLOAT, _IN_INT8 = 1, 4  # MatMulNBits' accuracy levels.


def block_format(matrix: Matrix, bits: int, block: int) -> BlockFormat:
    return BlockFormat(bits, block, bits < 8, "float16" if matrix.suits_float16 else "float32")


def open_cutter(files: ModelFiles) -> Cutter:
    return OnnxCutter(files)


def packed(
    files: ModelFiles, rounded: Iterable[Rounded], scratch: Path, rounds_inputs: bool
) -> bytes:
    model = mapped_model(files)
    infer_shapes(model)  # Nothing can infer them past the new operators.
    model.opset_imports.setdefault(_DOMAIN, 1)
    nodes = Nodes(model.graph, None)
    makers = {value.name: node for node in model.graph.all_nodes() for value in node.outputs}
    with (scratch / f"{uuid.uuid4().hex}{ONE_USE}").open("wb") as file:
        for each in rounded:
            stored = _Stored(model.graph, nodes, each, file)
            for reader in each[0].readers:
                new = Rewriting(nodes, makers[reader.name])
                level = _IN_INT8 if rounds_inputs else _IN_FLOAT
                new.finish(
                    stored.lookup(new) if reader.kind is Kind.LOOKUP else stored.product(new, level)
                )
        drop_unused(model)
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            _move(value, file)
    return serialised(model)


def _move(value: ir.Value, file: IO[bytes]) -> None:
    stored, path = value.const_value, Path(file.name)
    if (
        stored is not None
        and stored.nbytes >= LARGE_BYTES
        and not isinstance(stored, ir.ExternalTensor)
    ):
        start = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
        is_plain = stored.dtype.bitwidth >= 8
        length = file.write(
            np.ravel(stored.numpy()).view(np.uint8).data if is_plain else stored.tobytes()
        )
        value.const_value = ir.ExternalTensor(
            path.name,
            start,
            length,
            stored.dtype,
            shape=ir.Shape(stored.shape.numpy()),
            name=value.name or "",
            base_dir=path.parent,
        )


class _Stored:
    """One matrix's constants, which all of its readers share."""

    def __init__(self, graph: ir.Graph, nodes: Nodes, rounded: Rounded, file: IO[bytes]) -> None:
        self._graph, self._nodes = graph, nodes
        self._matrix, self._form, weight = rounded

        def constant(suffix: str, values: NDArray[Any]) -> ir.Value:
            _move(value := nodes.constant(f"{self._matrix.name}_{suffix}", values), file)
            return value

        self._steps = constant("q", weight.steps.reshape(*weight.scales.shape, -1))
        scales = constant("s", weight.scales)
        self._scales = {scales.dtype: scales}
        self._zeros = (
            constant("z", self._form.packed(weight.zeros)) if self._form.zero_points else None
        )
        self._layout: dict[str, Any] = {"bits": self._form.bits, "block_size": self._form.block}

    def product(self, new: Rewriting, level: int) -> ir.Value:
        (source, _, bias), (rows, columns) = new.given(3), self._matrix.shape
        given = source, self._steps, self._scales_for(new.node.inputs[1]), self._zeros
        result = new.op(
            "MatMulNBits", *given, K=columns, N=rows, accuracy_level=level, **self._layout
        )
        new.outputs(result, 1, _DOMAIN)
        if bias is None:
            return result
        result.type = new.node.outputs[0].type
        return new.op("Add", result, bias)

    def lookup(self, new: Rewriting) -> ir.Value:
        (table, places), (rows, columns) = new.given(2), self._matrix.shape
        flat = new.op("Reshape", self._steps, [rows, -1])
        flat.dtype, given = ir.DataType.UINT8, (flat, places, self._scales_for(table), self._zeros)
        result = new.op(
            "GatherBlockQuantized", *given, gather_axis=0, quantize_axis=1, **self._layout
        )
        new.outputs(result, 1, _DOMAIN)
        if not columns % self._form.block:
            return result
        result.type = new.node.outputs[0].type
        return new.op("Gather", result, list(range(columns)), axis=-1)

    def _scales_for(self, weights: ir.Value | None) -> ir.Value:
        """In the type that the node computes in. The runtime casts them once, as it loads."""
        dtype = (weights and weights.dtype) or ir.DataType.FLOAT
        if dtype not in self._scales:
            stored, name = next(iter(self._scales.values())), f"{self._matrix.name}_scales"
            self._scales[dtype] = self._nodes.add(
                "Cast", [stored], name, self._graph[0], to=int(dtype)
            )
        return self._scales[dtype]
