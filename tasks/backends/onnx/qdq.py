"""Write an ONNX model in QDQ form, with each operator at the precision that its recipe gives.

ONNX Runtime's own quantizer gives all operators one precision and each weight one axis, and takes
seconds for every build. The form here is the same, and tests hold it to that quantizer's.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.apply_edits import Editor
from calispan.tasks.backends.onnx.fused_forms import (
    RUNTIME_DOMAIN,
    as_dynamic_lstm,
    as_gemm,
    gather_integers,
)
from calispan.tasks.backends.onnx.graph import graph_of
from calispan.tasks.backends.onnx.ir_models import read_model, serialised
from calispan.tasks.backends.onnx.preparing import INT16_OPSET
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.grid import (
    Grid,
    fitting_bias,
    grid_for,
    round_weights,
    storable,
    weight_scales,
)
from calispan.tasks.core.recipe import FLOAT, SELECTION, Recipe
from calispan.tasks.graph import Graph, Kind, Layer, Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.model import Loaded

# These only pick or move values, so their results stay on their input's grid.
_SAME_GRID = {
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Resize"),
    *("MaxPool", "Gather", "GatherElements", "TopK"),
}
QUANTIZED = _SAME_GRID | {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Concat", "Where", "Pad", "CumSum"),
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "Softmax", "ArgMax"),
    *("AveragePool", "GlobalAveragePool"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "LSTM"),
}
"""The operators that ONNX Runtime's quantizers take by default."""
_TYPES = ("float32", "float16")
_BIAS = 2
_TYPED_QUANTIZE_OPSET = 21
_PROPAGATED_OVER = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}


def quantize(prepared: Loaded, edits: Edits, recipe: Recipe) -> Built:
    wide = any(decision.dtype == "int16" for decision in recipe.operators.values())
    editor = Editor(read_model(prepared, INT16_OPSET if wide else 0), edits)
    outputs = [
        (value.type, value.shape and value.shape.copy()) for value in editor.model.graph.outputs
    ]
    writer = _Writer(editor, graph_of(editor.model, prepared.model), recipe)
    writer.write()
    for value, declared in zip(editor.model.graph.outputs, outputs, strict=True):
        value.type, value.shape = declared  # Reading the graph may have renamed dynamic axes.
    content = serialised(editor.finished())
    return Built(content, writer.integer, writer.grids, writer.dynamic)


class _Writer:
    def __init__(self, editor: Editor, graph: Graph, recipe: Recipe) -> None:
        self.model, self._graph, self._recipe = editor.model, graph, recipe
        self.integer: dict[str, str] = {}
        self.grids: dict[str, Grid] = {}
        self.dynamic: list[str] = []
        self._nodes, self._biases = editor.nodes, editor.biases
        self._fast = SELECTION in recipe.steps and not recipe.integer_only
        self._shared: dict[tuple[Any, ...], ir.Value] = {}
        self._stored: dict[tuple[Any, ...], list[ir.Value]] = {}
        self._on_grid: dict[ir.Value, Grid] = {}

    def write(self) -> None:
        named = (
            (node, next(filter(None, (x.name for x in node.outputs)), ""))
            for node in self.model.graph.all_nodes()
        )
        known = [
            (node, self._graph.makers[name]) for node, name in named if name in self._graph.makers
        ]
        for node, operator in known:
            if operator.name in self.integer:  # It was fused into the one before it.
                continue
            dtype = self._recipe.precision(operator.name)
            data = list(self._data_inputs(node, operator))
            if operator.kind in (Kind.RECURRENT, Kind.CALL):
                self._lstm(node, operator, dtype)
            elif dtype != FLOAT and data and self._worth_quantizing(node, operator):
                self._quantize(node, operator, data, dtype)
            elif self._graph.layer(operator):
                self._keep_in_float(node, operator)
        if self.model.opset_imports.get("", 0) >= _TYPED_QUANTIZE_OPSET:
            self._stop_propagation()

    def _lstm(self, node: ir.Node, operator: Operator, dtype: str) -> None:
        """Other recurrent operators have no integer kernel, and a call's own ends stay floats."""
        names, constants = operator.inputs[1:3], self._graph.constants
        plain = all(x in constants and self._graph.type_of(x).dtype == FLOAT for x in names)
        if (
            node.op_type == "LSTM"
            and dtype != FLOAT
            and plain
            and not node.attributes.get_int("layout")
        ):
            as_dynamic_lstm(
                self._nodes, node, [constants[x] for x in names], self._recipe.weight_bits
            )
            self.model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
            self.integer[operator.name] = dtype
            self.dynamic.append(operator.name)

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
        layer, constants = self._graph.layer(operator), self._graph.constants
        self.integer[operator.name] = dtype
        weights = constants.get(operator.inputs[layer.weights]) if layer else None
        if layer and weights is not None:
            if operator.kind is Kind.LOOKUP and self._fast:
                gather_integers(self._nodes, node, operator.inputs[0], weights, operator.axis)
                return
            if operator.kind in (Kind.CONVOLUTION, Kind.PRODUCT):
                node, done = self._layer(node, operator, layer, weights, dtype)
                data = [position for position in data if position not in done]
        for position in data:
            self._input(node, position, operator.inputs[position], dtype)
        if self._fast and layer and self._gives_floats(operator):
            return
        for value, name in zip(node.outputs, operator.outputs, strict=False):
            if self._graph.type_of(name).dtype in _TYPES:
                source = self._on_grid.get(node.inputs[0]) if node.inputs[0] else None
                if source and operator.op_type in _SAME_GRID and not _overshoots(node):
                    self._output(value, name, source)
                else:
                    name = self._fuse_rectifier(value, name, dtype)
                    self._output(value, name, self._grid(name, dtype))

    def _gives_floats(self, layer: Operator) -> bool:
        """That spares one rounding. A product's kernel can do it at no cost, and in a transformer,
        the convolution that embeds the input is too small for its kernel to matter.
        """
        if layer.kind is Kind.CONVOLUTION and self._graph.has_attention:
            return all(
                self._recipe.precision(x.name) == FLOAT for x in self._graph.readers[layer.name]
            )
        return layer.kind is Kind.PRODUCT

    def _grid(self, name: str, dtype: str) -> Grid:
        if name in self._graph.constants:
            values = np.nan_to_num(self._graph.constants[name])
            ends = values.min(initial=0), values.max(initial=0)
        else:
            ends = self._recipe.ranges[name]
        # The runtime's x86 kernels take uint8, and it converts int8 only where one node reads it.
        stored = "uint8" if self._fast and dtype == "int8" else dtype
        return grid_for(*ends, stored, self._graph.type_of(name).dtype)

    def _input(self, node: ir.Node, position: int, name: str, dtype: str) -> Grid:
        value, float_type = node.inputs[position], self._graph.type_of(name).dtype
        assert value is not None
        grid, key = self._on_grid.get(value), (value, dtype, node.graph)
        grid = grid if grid and (grid.dtype == "int16") == (dtype == "int16") else None
        # The runtime fuses an operator only with a pair that is in the same subgraph.
        if not grid or value.graph is not node.graph:
            if key not in self._shared:
                grid = grid or self._grid(name, dtype)
                if name in self._graph.constants:
                    steps = grid.quantize(self._graph.constants[name])
                    stored = self._nodes.constant(f"{name}_quantized", steps)
                    made = self._nodes.dequantize(stored, name, grid, float_type, node)
                else:
                    made = self._nodes.round_trip(value, name, grid, float_type, node)
                    self.grids.setdefault(name, grid)
                self._shared[key], self._on_grid[made] = made, grid
            value = self._shared[key]
            node.replace_input_with(position, value)
        return self._on_grid[value]

    def _output(self, value: ir.Value, name: str, grid: Grid) -> None:
        made = self._nodes.round_trip_all(value, name, grid, self._graph.type_of(name).dtype)
        self._on_grid[made] = self.grids[name] = grid

    def _layer(
        self, node: ir.Node, operator: Operator, layer: Layer, weights: NDArray[Any], dtype: str
    ) -> tuple[ir.Node, list[int]]:
        """Returns the node that is now the layer, and the inputs that are dealt with."""
        name, bits = operator.inputs[layer.weights], self._recipe.weight_bits
        axis = None
        if layer.weight_axis is not None and (
            operator.kind is Kind.CONVOLUTION or (weights.ndim == 2 and layer.weights)
        ):
            axis = layer.weight_axis % weights.ndim
        bias = self._biases.pop(node, self._bias(node, operator, weights, axis))
        if node.op_type == "MatMul" and axis is not None and (self._fast or bias is not None):
            node = as_gemm(self._nodes, node, self._rows(node, len(weights)), weights.shape[1])
        source = self._input(node, layer.data, operator.inputs[layer.data], dtype)
        scales = weight_scales(weights, axis, bits)
        scales = scales if bias is None else fitting_bias(scales, bias, source.scale)
        scales = storable(scales, weights.dtype.name)
        key = (name, axis, scales.tobytes())
        if key not in self._stored:
            steps = round_weights(weights, scales, axis, bits)
            self._stored[key] = self._nodes.stored_weights(name, steps, scales)
        if (key, node.graph) not in self._shared:
            self._shared[key, node.graph] = self._nodes.weights(name, self._stored[key], axis, node)
        node.replace_input_with(layer.weights, self._shared[key, node.graph])
        if bias is not None:
            units = (scales.astype(float) * source.scale).astype(np.float32)
            stored = self._nodes.stored_weights(
                f"{operator.name}/bias", np.rint(bias / units.astype(float)).astype(np.int32), units
            )
            node.resize_inputs(_BIAS + 1)
            node.replace_input_with(
                _BIAS, self._nodes.weights(f"{operator.name}/bias", stored, 0, node)
            )
        # Any other constant bias is better left in float, where that is allowed.
        left = bias is not None or (self._graph.bias(operator) and not self._recipe.integer_only)
        return node, [layer.data, layer.weights, *([_BIAS] if left else [])]

    def _rows(self, node: ir.Node, width: int) -> ir.Value:
        """The node's first input as a matrix."""
        value = node.inputs[0]
        assert value
        key = value, width, node.graph
        if key not in self._shared:
            shape = self._nodes.constant(f"{value.name}/matrix", np.array([-1, width], np.int64))
            self._shared[key] = self._nodes.add(
                "Reshape", [value, shape], f"{value.name}/rows", node
            )
        return self._shared[key]

    def _bias(
        self, node: ir.Node, operator: Operator, weights: NDArray[Any], axis: int | None
    ) -> NDArray[Any] | None:
        """One that can be stored as int32. In float16, its scale would be too small to store."""
        bias = self._graph.constants.get(self._graph.bias(operator))
        plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        if bias is None or axis is None or not plain or bias.dtype != np.float32:
            return None
        channels = weights.shape[axis]
        return bias.ravel() if bias.shape in ((channels,), (1, channels)) else None

    def _fuse_rectifier(self, value: ir.Value, name: str, dtype: str) -> str:
        """A grid that starts at zero does the work of a Relu. Returns the tensor that is left."""
        readers = self._graph.readers[name]
        if len(readers) != 1 or value.is_graph_output() or readers[0].kind is not Kind.RECTIFIER:
            return name
        reader = readers[0]
        if reader.subgraph != self._graph.makers[name].subgraph:
            return name
        if value.consumers()[0].op_type != reader.op_type:  # A reshape was put in between.
            return name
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

    def _stop_propagation(self) -> None:
        """ONNX Runtime copies a Q and DQ pair across a float operator that only moves values.

        From operator set 21 on, it marks the copy as int8, turns its zero point into uint8, and
        then rejects the model. It does not look past a Sum.
        """
        for node in list(self.model.graph.all_nodes()):
            if node.op_type not in _PROPAGATED_OVER or not (given := node.inputs[0]):
                continue
            result = node.outputs[0]
            after_pair = _is_signed(given.producer(), "DequantizeLinear")
            before_pair = [_is_signed(x, "QuantizeLinear") for x in result.consumers()]
            if after_pair and not (before_pair and all(before_pair)):
                barrier = self._nodes.add("Sum", [given], f"{result.name}_input", node)
                node.replace_input_with(0, barrier)
            elif not after_pair and any(before_pair):
                with self._nodes.replacing(result) as place:
                    place.result = self._nodes.add(
                        "Sum", [result], f"{result.name}_output", place.before
                    )


def _is_signed(node: ir.Node | None, op_type: str) -> bool:
    """Whether it is such a node, with an int8 zero point."""
    zero = node.inputs[2] if node and node.op_type == op_type and len(node.inputs) > 2 else None
    return zero is not None and zero.dtype == ir.DataType.INT8


def _overshoots(node: ir.Node) -> bool:
    return node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic"
