"""Make edits to a float ONNX model."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.ir_models import drop_unused, read_model, serialised
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.rewriting import Rewriting
from calispan.tasks.graph.edits import EQUALISED, Edits, InputEdit, LayerEdit
from calispan.tasks.graph.rotation import hadamard
from calispan.tasks.models.files import ModelFiles

_DATA, _WEIGHTS, _BIAS = range(3)  # Of every layer that passes can tune.


def edit(prepared: ModelFiles, edits: Edits) -> bytes:
    return serialised(Editor(read_model(prepared), edits, prepared.model.scratch).finished())


class Editor:
    def __init__(self, model: ir.Model, edits: Edits, scratch: Path | None) -> None:
        self.model, self.nodes, self._edits = model, Nodes(model.graph, scratch), edits
        self.biases: dict[ir.Node, NDArray[np.float32]] = {}
        """Those still to add, since a MatMul has no input for one."""
        values = ir.convenience.create_value_mapping(model.graph)
        makers = {value.name: node for node in model.graph.all_nodes() for value in node.outputs}
        for name, array in edits.constants.items():
            self.nodes.make_constant(values[name], array)
        for name, smoothing in edits.inputs.items():
            self._smooth(values[name], [makers[reader] for reader in smoothing.readers], smoothing)
        for name, layer in edits.layers.items():
            self._edit_layer(makers[name], name, layer)
            if layer.source:
                makers[name].replace_input_with(_DATA, values[layer.source])
        for name, layer in edits.layers.items():
            for absorbed in layer.absorbed:
                self.nodes.bypass(makers[absorbed], makers[name].outputs[0])

    def finished(self) -> ir.Model:
        for node, bias in self.biases.items():
            (product,) = node.outputs
            with self.nodes.replacing(product, "product") as place:
                added = self.nodes.constant(f"{product.name}/bias", bias)
                place.result = self.nodes.add("Add", [product, added], "biased", place.before)
        for value in (value for node in self.model.graph.all_nodes() for value in node.outputs):
            if value.name in self._edits.rescaled:
                self.nodes.rename(value, value.name + EQUALISED)
        drop_unused(self.model)
        return self.model

    def _smooth(self, value: ir.Value, readers: list[ir.Node], edit: InputEdit) -> None:
        name, before = f"{value.name}{edit.suffix}", self.nodes.ahead_of(readers)
        result = self._rotate(value, name, edit.rotation, before) if edit.rotation else value
        steps = {"Mul": edit.scale} | ({} if edit.offset is None else {"Add": edit.offset})
        if not edit.rotation and (folded := self._in_norm(value, readers, name, edit)):
            result, steps = folded, {}
        elif (edit.scale == 1).all() and edit.offset is not None:
            del steps["Mul"]
        for number, (op_type, values) in enumerate(steps.items(), 1):
            inputs = [result, self.nodes.constant(f"{name}/{op_type}", values)]
            result = self.nodes.add(
                op_type, inputs, name if number == len(steps) else f"{name}/scaled", before
            )
            result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), value.shape
        for reader in readers:
            reader.replace_input_with(_DATA, result)

    def _in_norm(
        self, value: ir.Value, readers: list[ir.Node], name: str, edit: InputEdit
    ) -> ir.Value | None:
        """A norm that nothing else reads can scale and shift at no cost."""
        norm = value.producer()
        if not norm or norm.op_type != "LayerNormalization" or value is not norm.outputs[0]:
            return None
        if value.is_graph_output() or not set(value.consumers()) <= set(readers):
            return None
        new = Rewriting(self.nodes, norm)
        (data, _, bias), scale, shift = new.given(3), new.constant(1), new.constant(2)
        if scale is None or (bias and shift is None) or scale.shape != edit.scale.shape:
            return None
        shift = (0 if shift is None else shift) * edit.scale
        shift = shift if edit.offset is None else shift + edit.offset
        result = new.op(norm.op_type, data, scale * edit.scale, shift, **new.attributes)
        self.nodes.rename(result, name)
        result.type, result.shape = value.type, value.shape
        return result

    def _rotate(self, value: ir.Value, name: str, size: int, before: ir.Node) -> ir.Value:
        add = partial(self.nodes.add, before=before)
        grouped = self.nodes.shared("rotation/shape", np.array([-1, size], np.int64))
        groups = add("Reshape", [value, grouped], f"{name}/groups")
        matrix = self.nodes.shared("rotation/hadamard", hadamard(size))
        mixed = add("MatMul", [groups, matrix], f"{name}/mixed")
        shape = add("Shape", [value], f"{name}/shape")
        result = self.nodes.shaped(mixed, shape, value, f"{name}/joined", before)
        result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), value.shape
        return result

    def _edit_layer(self, node: ir.Node, name: str, edit: LayerEdit) -> None:
        """Into new initializers, since other layers may share the old ones."""
        weights = node.inputs[_WEIGHTS]
        stored = None if weights is None else ir.convenience.get_const_tensor(weights)
        if edit.weights and stored is not None and not edit.quantized:
            changed = self.nodes.constant(f"{name}/weights", edit.weights(stored.numpy()))
            node.replace_input_with(_WEIGHTS, changed)
        if edit.bias is not None and node.op_type == "MatMul":
            self.biases[node] = edit.bias.astype(np.float32)
        elif edit.bias is not None:
            node.resize_inputs(_BIAS + 1)
            node.replace_input_with(
                _BIAS, self.nodes.constant(f"{name}/bias", edit.bias.astype(np.float32))
            )
