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
from calispan.tasks.backends.onnx.barriers import keep_norms_apart, keep_weights, stop_propagation
from calispan.tasks.backends.onnx.fused_forms import (
    as_gemm,
)
from calispan.tasks.backends.onnx.graph import graph_of
from calispan.tasks.backends.onnx.hybrid_forms import (
    HybridWriter,
)
from calispan.tasks.backends.onnx.ir_models import read_model, serialised
from calispan.tasks.backends.onnx.layer_writing import LayerWriting
from calispan.tasks.backends.onnx.preparing import INT16_OPSET
from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.graph import Graph, Kind, Layer, Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.schemes.format import Format, Grid, least_scales_for
from calispan.tasks.schemes.scheme import ACTIVATIONS, FLOAT, INT8, UINT8, Scheme
from calispan.tasks.targets.recipe import Recipe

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
# Qualcomm's kernels have these.
_UINT16_RANGES = {"Sigmoid": (0.0, 1 - 2**-16), "Tanh": (-1.0, 1 - 2**-15)}
_BIAS = 2


def quantize(prepared: ModelFiles, edits: Edits, recipe: Recipe) -> tuple[bytes, Outcome]:
    wide = any(decision.scheme.bits == 16 for decision in recipe.operators.values())
    editor = Editor(read_model(prepared, INT16_OPSET if wide else 0), edits, prepared.model.scratch)
    outputs = [
        (value.type, value.shape and value.shape.copy()) for value in editor.model.graph.outputs
    ]
    writer = _Writer(editor, graph_of(editor.model, prepared.model), edits, recipe)
    writer.write()
    for value, declared in zip(editor.model.graph.outputs, outputs, strict=True):
        value.type, value.shape = declared  # Reading the graph may have renamed dynamic axes.
    content = serialised(editor.finished())
    return content, Outcome(writer.integer, writer.grids, writer.hybrids.recurrent)


class _Writer:
    def __init__(self, editor: Editor, graph: Graph, edits: Edits, recipe: Recipe) -> None:
        self.model, self._graph, self._recipe = editor.model, graph, recipe
        self.integer: dict[str, str] = {}
        self.grids: dict[str, Grid] = {}
        self._layers = LayerWriting(editor, graph, edits, recipe, self.integer)
        self.hybrids = HybridWriter(self._layers)
        self._nodes, self._biases = editor.nodes, editor.biases
        self._target, self._fast = recipe.target, recipe.target.floats_between_layers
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
            scheme = self._recipe.scheme(operator.name)
            data = list(self._data_inputs(node, operator))
            if operator.kind in (Kind.RECURRENT, Kind.CALL):
                self.hybrids.write_lstm(node, operator, scheme)
            elif scheme.is_hybrid:
                self.hybrids.write(node, operator, scheme)
            elif scheme != FLOAT and data and self._worth_quantizing(node, operator):
                self._quantize(node, operator, data, scheme)
            elif self._graph.layer(operator):
                keep_weights(self._nodes, node)
        stop_propagation(self._nodes, self.model)
        if self._fast and self._graph.has_attention:
            keep_norms_apart(self.model)

    def _data_inputs(self, node: ir.Node, operator: Operator) -> Iterator[int]:
        layer = self._graph.layer(operator)
        for position, name in enumerate(operator.inputs[: len(node.inputs)]):
            is_data = (
                self._graph.type_of(name).dtype in _TYPES and position not in operator.controls
            )
            # A norm's parameters are few, and no kernel is the faster for their being integers.
            is_parameter = operator.kind is Kind.NORM and layer and position != layer.data
            if is_data and (not self._target.allows_float or not is_parameter):
                yield position

    def _worth_quantizing(self, node: ir.Node, operator: Operator) -> bool:
        """Moving float values about gains nothing from integers."""
        if not self._target.allows_float or self._graph.layer(operator):
            return True
        return operator.op_type not in _SAME_GRID or node.inputs[0] in self._on_grid

    def _quantize(self, node: ir.Node, operator: Operator, data: list[int], scheme: Scheme) -> None:
        layer, constants, own = (
            self._graph.layer(operator),
            self._graph.constants,
            scheme.activations,
        )
        assert own
        self.integer[operator.name] = scheme.name
        if layer and (name := operator.inputs[layer.weights]) in constants:
            if operator.kind is Kind.LOOKUP and self._fast:
                self._layers.write_table(node, operator, name)
                return
            if operator.kind in (Kind.CONVOLUTION, Kind.PRODUCT):
                node, done = self._layer(node, operator, layer, scheme)
                data = [position for position in data if position not in done]
        for position in data:
            self._input(node, position, operator.inputs[position], own)
        if self._target.gives_floats(self._graph, operator, self._recipe.static):
            return
        for value, name in zip(node.outputs, operator.outputs, strict=False):
            if self._graph.type_of(name).dtype in _TYPES:
                source = self._on_grid.get(node.inputs[0]) if node.inputs[0] else None
                if source and operator.op_type in _SAME_GRID and not _overshoots(node):
                    self._output(value, name, source)
                else:
                    name = self._fuse_rectifier(value, name, scheme)
                    self._output(value, name, self._grid(name, own))

    def _grid(self, name: str, own: Format) -> Grid:
        if name in self._graph.constants:
            values = np.nan_to_num(self._graph.constants[name])
            ends = values.min(initial=0), values.max(initial=0)
        else:
            ends = self._recipe.ranges[name]
        if own.dtype == "uint16" and (maker := self._graph.makers.get(name)):
            ends = _UINT16_RANGES.get(maker.op_type, ends)
        # The runtime's x86 kernels take uint8, and it converts int8 only where one node reads it.
        stored = UINT8 if self._fast and own == INT8 else own
        return stored.grid(*ends, self._graph.type_of(name).dtype)

    def _input(self, node: ir.Node, position: int, name: str, own: Format) -> Grid:
        value, float_type = node.inputs[position], self._graph.type_of(name).dtype
        assert value is not None
        grid, key = self._on_grid.get(value), (value, own, node.graph)
        grid = grid if grid and ACTIVATIONS[grid.dtype].bits == own.bits else None
        # The runtime fuses an operator only with a pair that is in the same subgraph.
        if not grid or value.graph is not node.graph:
            if key not in self._shared:
                grid = grid or self._grid(name, own)
                if name in self._graph.constants:
                    values = np.nan_to_num(self._graph.constants[name].astype(float))
                    steps = ACTIVATIONS[grid.dtype].quantize(values, grid.scale, grid.zero_point)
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
        self, node: ir.Node, operator: Operator, layer: Layer, scheme: Scheme
    ) -> tuple[ir.Node, list[int]]:
        """Returns the node that is now the layer, and the inputs that are dealt with."""
        assert scheme.weights and scheme.activations
        name, axis = operator.inputs[layer.weights], None
        shape = [length or 0 for length in self._graph.type_of(name).shape or ()]
        if layer.weight_axis is not None and (
            operator.kind is Kind.CONVOLUTION or (len(shape) == 2 and layer.weights)
        ):
            axis = layer.weight_axis % len(shape)
        bias, takes_bias = None, not self._target.rounds_inputs_only
        if axis is not None and takes_bias:
            bias = self._biases.pop(node, self._bias(node, operator, shape[axis]))
            bias = (
                self._layers.with_addend(node, operator, bias, shape[axis]) if self._fast else bias
            )
        if (
            node.op_type == "MatMul"
            and axis is not None
            and takes_bias
            and (self._fast or bias is not None)
        ):
            node = as_gemm(self._nodes, node, self._rows(node, shape[0]), shape[1])
        source = self._input(node, layer.data, operator.inputs[layer.data], scheme.activations)
        least = np.zeros(()) if bias is None else least_scales_for(bias, source.scale)
        if given := self._layers.given(operator):
            found = given.with_least_scales(least)
        else:
            found = scheme.weights.round_weights(self._graph.constants[name], axis, least)
        scales = found.scales
        key = (name, axis, scales.tobytes(), given)
        if key not in self._stored:
            self._stored[key] = self._nodes.stored_weights(name, found.integers, scales)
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
        left = (
            bias is not None
            or not takes_bias
            or (self._graph.bias(operator) and self._target.allows_float)
        )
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

    def _bias(self, node: ir.Node, operator: Operator, channels: int) -> NDArray[Any] | None:
        """One that can be stored as int32. In float16, its scale would be too small to store."""
        bias = self._graph.constants.get(self._graph.bias(operator))
        plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        if bias is None or not plain or bias.dtype != np.float32:
            return None
        return bias.ravel() if bias.shape in ((channels,), (1, channels)) else None

    def _fuse_rectifier(self, value: ir.Value, name: str, scheme: Scheme) -> str:
        """A grid that starts at zero does the work of a Relu. Returns the tensor that is left."""
        readers = self._graph.readers[name]
        if len(readers) != 1 or value.is_graph_output() or readers[0].kind is not Kind.RECTIFIER:
            return name
        reader = readers[0]
        if reader.subgraph != self._graph.makers[name].subgraph:
            return name
        if value.consumers()[0].op_type != reader.op_type:  # A reshape was put in between.
            return name
        starts_at_zero = scheme.activations and not scheme.activations.symmetric
        if (
            scheme != self._recipe.scheme(reader.name)
            or not starts_at_zero
            or reader.inputs[0] != name
        ):
            return name
        low, high = self._recipe.ranges[reader.name]
        bottom, top = self._bounds(reader)
        if not bottom == 0 <= low <= high <= top or high == 0:
            return name
        self._nodes.bypass(value.consumers()[0], value)
        self.integer[reader.name] = scheme.name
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


def _overshoots(node: ir.Node) -> bool:
    return node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic"
