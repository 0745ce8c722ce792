"""Write an ONNX model in QDQ form, with each operator at the precision that its recipe gives.

ONNX Runtime's own quantizer gives all operators one precision and each weight one axis, and takes
seconds for every build. The form here is the same, and tests hold it to that quantizer's.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.describe import parse
from calispan.tasks.backends.onnx.editing import finished
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.preparing import INT16_OPSET, on_opset
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.graph import Graph, Kind, Layer, Operator
from calispan.tasks.core.grid import (
    Grid,
    fitting_bias,
    grid_for,
    round_weights,
    storable,
    weight_scales,
)
from calispan.tasks.core.model import Loaded
from calispan.tasks.core.recipe import FLOAT, Recipe

# These only pick or move values, so their results stay on their input's grid.
_SAME_GRID = {
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Resize"),
    *("MaxPool", "Gather", "GatherElements", "TopK"),
}
QUANTIZED = _SAME_GRID | {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Concat", "Where", "Pad", "CumSum"),
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "Softmax", "ArgMax"),
    *("AveragePool", "GlobalAveragePool"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
}
"""The operators that ONNX Runtime's quantizer takes by default."""
_TYPES = ("float32", "float16")


def quantize(prepared: Loaded, graph: Graph, recipe: Recipe) -> Built:
    proto = parse(prepared.content, prepared.model.label)
    if any(decision.dtype == "int16" for decision in recipe.operators.values()):
        proto = on_opset(proto, INT16_OPSET)
    writer = _Writer(ir.serde.deserialize_model(proto), graph, recipe)
    writer.write()
    return Built(finished(writer.model), writer.integer, writer.grids)


class _Writer:
    def __init__(self, model: ir.Model, graph: Graph, recipe: Recipe) -> None:
        self.model, self._graph, self._recipe = model, graph, recipe
        self.integer: dict[str, str] = {}
        self.grids: dict[str, Grid] = {}
        self._nodes = Nodes(model.graph)
        self._shared: dict[tuple[Any, ...], ir.Value] = {}
        self._on_grid: dict[ir.Value, Grid] = {}

    def write(self) -> None:
        named = (
            (node, next(filter(None, (x.name for x in node.outputs)), ""))
            for node in self.model.graph
        )
        known = [
            (node, self._graph.makers[name]) for node, name in named if name in self._graph.makers
        ]
        for node, operator in known:
            if operator.name in self.integer:  # It was fused into the one before it.
                continue
            dtype = self._recipe.precision(operator.name)
            data = list(self._data_inputs(node, operator))
            if dtype != FLOAT and data and self._worth_quantizing(node, operator):
                self._quantize(node, operator, data, dtype)
            elif self._graph.layer(operator):
                self._keep_in_float(node, operator)

    def _data_inputs(self, node: ir.Node, operator: Operator) -> Iterator[int]:
        layer = self._graph.layer(operator)
        for position, name in enumerate(operator.inputs[: len(node.inputs)]):
            is_data = (
                self._graph.type_of(name).dtype in _TYPES and position not in operator.controls
            )
            # A norm's parameters are few, and no kernel is the faster for their being integers.
            is_parameter = operator.kind is Kind.NORM and layer and position != layer.data
            if is_data and (self._recipe.integer_only or not is_parameter):
                yield position

    def _worth_quantizing(self, node: ir.Node, operator: Operator) -> bool:
        """Moving float values about gains nothing from integers."""
        if self._recipe.integer_only or self._graph.layer(operator):
            return True
        return operator.op_type not in _SAME_GRID or node.inputs[0] in self._on_grid

    def _quantize(self, node: ir.Node, operator: Operator, data: list[int], dtype: str) -> None:
        layer = self._graph.layer(operator)
        weighted = operator.kind in (Kind.CONVOLUTION, Kind.PRODUCT) and layer
        done = self._layer(node, operator, layer, dtype) if weighted and layer else ()
        for position in data:
            if position not in done:
                self._input(node, position, operator.inputs[position], dtype)
        self.integer[operator.name] = dtype
        for value, name in zip(node.outputs, operator.outputs, strict=False):
            if self._graph.type_of(name).dtype in _TYPES:
                source = self._on_grid.get(node.inputs[0]) if node.inputs[0] else None
                if source and operator.op_type in _SAME_GRID and not _overshoots(node):
                    self._output(value, name, source)
                else:
                    name = self._fuse_rectifier(value, name, dtype)
                    self._output(value, name, self._grid(name, dtype))

    def _grid(self, name: str, dtype: str) -> Grid:
        if name in self._graph.constants:
            values = np.nan_to_num(self._graph.constants[name])
            ends = values.min(initial=0), values.max(initial=0)
        else:
            ends = self._recipe.ranges[name]
        return grid_for(*ends, dtype, self._graph.type_of(name).dtype)

    def _input(self, node: ir.Node, position: int, name: str, dtype: str) -> Grid:
        value, float_type = node.inputs[position], self._graph.type_of(name).dtype
        assert value is not None
        if value not in self._on_grid or self._on_grid[value].dtype != dtype:
            if (name, dtype) not in self._shared:
                grid = self._grid(name, dtype)
                if name in self._graph.constants:
                    stored = self._nodes.constant(
                        f"{name}_quantized", grid.quantize(self._graph.constants[name])
                    )
                    made = self._nodes.dequantize(stored, name, grid, float_type, node)
                else:
                    made = self._nodes.round_trip(value, name, grid, float_type, node)
                    self.grids.setdefault(name, grid)
                self._shared[name, dtype], self._on_grid[made] = made, grid
            value = self._shared[name, dtype]
            node.replace_input_with(position, value)
        return self._on_grid[value]

    def _output(self, value: ir.Value, name: str, grid: Grid) -> None:
        made = self._nodes.round_trip_all(value, name, grid, self._graph.type_of(name).dtype)
        self._on_grid[made] = self.grids[name] = grid

    def _layer(self, node: ir.Node, operator: Operator, layer: Layer, dtype: str) -> list[int]:
        """Returns the inputs that it has dealt with."""
        name, bits = operator.inputs[layer.weights], self._recipe.weight_bits
        if name not in self._graph.constants:
            return []
        source = self._input(node, layer.data, operator.inputs[layer.data], dtype)
        weights = self._graph.constants[name]
        per_channel = operator.kind is Kind.CONVOLUTION or (weights.ndim == 2 and layer.weights)
        axis = (
            layer.weight_axis % weights.ndim
            if per_channel and layer.weight_axis is not None
            else None
        )
        scales, bias = weight_scales(weights, axis, bits), self._bias(node, operator, weights, axis)
        if bias is not None:
            scales = fitting_bias(scales, bias, source.scale)
        scales = storable(scales, weights.dtype.name)
        key = (name, axis, scales.tobytes())
        if key not in self._shared:
            steps = round_weights(weights, scales, axis, bits)
            self._shared[key] = self._nodes.weights(name, steps, scales, axis, node)
        node.replace_input_with(layer.weights, self._shared[key])
        if layer.bias is None or not self._graph.bias(operator):
            return [layer.data, layer.weights]
        if bias is not None:
            units = (scales.astype(float) * source.scale).astype(np.float32)
            steps = np.rint(bias / units.astype(float)).astype(np.int32)
            made = self._nodes.weights(self._graph.bias(operator), steps, units, 0, node)
            node.replace_input_with(layer.bias, made)
        elif self._recipe.integer_only:
            return [layer.data, layer.weights]
        return [layer.data, layer.weights, layer.bias]

    def _bias(
        self, node: ir.Node, operator: Operator, weights: NDArray[Any], axis: int | None
    ) -> NDArray[Any] | None:
        """One that can be stored as int32. In float16, its scale would be too small to store."""
        bias = self._graph.constants.get(self._graph.bias(operator))
        plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        if bias is None or axis is None or not plain or bias.dtype != np.float32:
            return None
        return (
            bias.ravel()
            if bias.shape in ((weights.shape[axis],), (1, weights.shape[axis]))
            else None
        )

    def _fuse_rectifier(self, value: ir.Value, name: str, dtype: str) -> str:
        """A grid that starts at zero does the work of a Relu. Returns the tensor that is left."""
        readers = self._graph.readers[name]
        if len(readers) != 1 or value.is_graph_output() or readers[0].kind is not Kind.RECTIFIER:
            return name
        reader = readers[0]
        if not dtype == self._recipe.precision(reader.name) == "int8" or reader.inputs[0] != name:
            return name
        low, high = self._recipe.ranges[reader.name]
        bottom, top = self._bounds(reader)
        if not bottom == 0 <= low <= high <= top or high == 0:
            return name
        self._nodes.bypass(value.consumers()[0], value)
        self.integer[reader.name] = dtype
        return reader.name

    def _bounds(self, rectifier: Operator) -> tuple[float, float]:
        """NaN where one is not a constant."""
        if rectifier.op_type == "Relu":
            return 0, np.inf
        bottom, top = (
            np.asarray(self._graph.constants.get(name, np.nan) if name else default).item()
            for name, default in zip(
                (*rectifier.inputs[1:], "", ""), (-np.inf, np.inf), strict=False
            )
        )
        return bottom, top

    def _keep_in_float(self, node: ir.Node, operator: Operator) -> None:
        """ONNX Runtime quantizes a float layer's weights itself if it lies between DQ and Q."""
        value = node.inputs[0]
        if (
            operator.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
            and value in self._on_grid
        ):
            node.replace_input_with(
                0, self._nodes.add("Sum", [value], f"{operator.name}_input", node)
            )


def _overshoots(node: ir.Node) -> bool:
    return node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic"
