"""Layers that have integer weights, but take and give floats."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.barriers import keep_weights
from calispan.tasks.backends.onnx.fused_forms import RUNTIME_DOMAIN, as_dynamic_lstm
from calispan.tasks.backends.onnx.layer_writing import LayerWriting
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.rewriting import Rewriting
from calispan.tasks.graph import Kind, Operator
from calispan.tasks.schemes import DYNAMIC, WEIGHTS_ONLY
from calispan.tasks.schemes.format import QuantizedWeight, along
from calispan.tasks.schemes.scheme import FLOAT, Scheme

_BIAS = 2


class HybridWriter:
    def __init__(self, layers: LayerWriting) -> None:
        self._layers, self._graph, self._nodes = layers, layers.graph, layers.editor.nodes
        self._rounded: dict[object, list[ir.Value]] = {}
        self.recurrent: list[str] = []
        """The LSTMs, which are dynamic in any scheme."""

    def write(self, node: ir.Node, operator: Operator, scheme: Scheme) -> None:
        """The runtime's dynamic convolution is far slower than its float one, so none is used."""
        layers, layer, constants = self._layers, self._graph.layer(operator), self._graph.constants
        name = operator.inputs[layer.weights] if layer else ""
        dtype, shape = self._graph.type_of(name)
        if not (layer and scheme.weights and name in constants and dtype in ("float32", "float16")):
            return
        layers.integer[operator.name] = WEIGHTS_ONLY
        if operator.kind is Kind.LOOKUP:
            layers.write_table(node, operator, name)
            return
        rank = len(shape or ())
        axis = None if layer.weight_axis is None or rank < 2 else layer.weight_axis % rank
        found = layers.given(operator) or scheme.weights.round_weights(constants[name], axis)
        is_plain = rank == 2 and layer.weight_input_axis is not None and dtype == FLOAT.name
        if scheme.activations and operator.kind is Kind.PRODUCT and is_plain:
            if (key := (node.inputs[0], node.graph)) not in self._rounded:
                self._rounded[key] = _rounded_as_it_runs(self._nodes, node)
            layers.integer[operator.name] = DYNAMIC
            own = layers.editor.biases.pop(node, None)
            added = layers.with_addend(node, operator, own, len(found.scales))
            bias = next(iter(node.inputs[_BIAS:]), None) if added is None else added
            _as_dynamic_product(self._nodes, node, self._rounded[key], found, bias)
        else:
            _stored_as_integers(self._nodes, node, layer.weights, name, found)
            keep_weights(self._nodes, node)

    def write_lstm(self, node: ir.Node, operator: Operator, scheme: Scheme) -> None:
        """Other recurrent operators have no integer kernel, and a call's own ends stay floats."""
        names, constants = operator.inputs[1:3], self._graph.constants
        plain = all(x in constants and self._graph.type_of(x).dtype == FLOAT.name for x in names)
        is_lstm = node.op_type == "LSTM" and not node.attributes.get_int("layout")
        if is_lstm and plain and scheme.weights:
            as_dynamic_lstm(self._nodes, node, [constants[x] for x in names], scheme.weights)
            self._layers.editor.model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
            self._layers.integer[operator.name] = DYNAMIC if scheme.is_hybrid else scheme.name
            self.recurrent.append(operator.name)


def _stored_as_integers(
    nodes: Nodes, node: ir.Node, position: int, name: str, weights: QuantizedWeight
) -> None:
    """The runtime works a Cast and a Mul out once. A DequantizeLinear would run every time."""
    scales, rank = weights.scales, len(weights.integers.shape)
    steps, kind = (
        nodes.shared(f"{name}_q", weights.integers),
        ir.DataType.from_numpy(scales.dtype),
    )
    floats = nodes.add("Cast", [steps], f"{name}_steps", node, to=int(kind))
    units = nodes.constant(f"{name}_scale", along(scales, weights.axis, rank))
    node.replace_input_with(position, nodes.add("Mul", [floats, units], f"{name}_dq", node))


def _rounded_as_it_runs(nodes: Nodes, node: ir.Node) -> list[ir.Value]:
    """The node's first input as uint8, with its scale and its zero point."""
    new = Rewriting(nodes, node)
    return new.outputs(new.op("DynamicQuantizeLinear", node.inputs[0], name="input"), 3)


def _as_dynamic_product(
    nodes: Nodes,
    node: ir.Node,
    rounded: list[ir.Value],
    weights: QuantizedWeight,
    bias: NDArray[Any] | ir.Value | None,
) -> None:
    """In the very form that ONNX Runtime fuses into one kernel."""
    new, (steps, scale, zero) = Rewriting(nodes, node), rounded
    matrix = weights.integers if weights.axis else np.asarray(weights.integers).T
    stored = nodes.shared(f"{node.outputs[0].name}/weights", matrix)
    zeros = nodes.shared("zeros", np.zeros(weights.scales.shape, np.int8))
    result = new.op("MatMulInteger", steps, stored, zero, zeros)
    result = new.op("Cast", result, to=int(ir.DataType.FLOAT))
    result = new.op("Mul", result, new.op("Mul", scale, weights.scales, name="scales"))
    new.finish(result if bias is None else new.op("Add", result, bias))
