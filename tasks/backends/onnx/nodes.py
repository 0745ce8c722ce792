"""Add nodes to an ONNX graph, under names that are not taken."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.graph import subgraphs_of
from calispan.tasks.models.files import ONE_USE
from calispan.tasks.schemes.format import Grid
from calispan.tasks.support.mapped import LARGE_BYTES, Mapped

_ALLOWZERO_OPSET = 14


@dataclass
class Place:
    before: ir.Node
    result: ir.Value


class Nodes:
    """Each new node goes just before the node that is given. Initializers go in the main graph.

    Names are brief, since they are a fifth of a small model's file.
    """

    def __init__(self, graph: ir.Graph, scratch: Path | None) -> None:
        self._graph, self._scratch = graph, scratch
        self._taken = set(ir.convenience.create_value_mapping(graph))
        self._has_subgraphs = any(map(subgraphs_of, graph))
        self._shared: dict[object, ir.Value] = {}
        self._numbers = count()
        self._node_names = {node.name for node in graph.all_nodes()}

    def constant(self, name: str, values: NDArray[Any] | Mapped) -> ir.Value:
        """A large one goes to the scratch folder, if there is one."""
        if not isinstance(values, Mapped):
            if not self._scratch or values.nbytes < LARGE_BYTES:
                return self._initializer(name, ir.Tensor(np.asarray(values, order="C")))
            values = Mapped.saved(values, self._scratch, ONE_USE)
        dtype, file = np.dtype(values.dtype), values.file
        place = file.name, values.offset, math.prod(values.shape) * dtype.itemsize
        kind, shape = ir.DataType.from_numpy(dtype), ir.Shape(values.shape)
        stored = ir.ExternalTensor(*place, kind, shape=shape, name=name, base_dir=file.parent)
        return self._initializer(name, stored)

    def shared(self, name: str, given: NDArray[Any] | Mapped) -> ir.Value:
        """Stored once, however many layers have these very values, as two branches may."""
        values = np.asarray(given, order="C")
        key = values.shape, values.dtype, hashlib.sha1(values.data, usedforsecurity=False).digest()
        if key not in self._shared:
            self._shared[key] = self.constant(name, given)
        return self._shared[key]

    def make_constant(self, value: ir.Value, values: NDArray[Any]) -> None:
        """All that read the tensor read a constant of its name instead."""
        name = value.name or ""
        self.rename(value, f"{name}/replaced")
        value.replace_all_uses_with(self.constant(name, values))

    def _initializer(self, name: str, tensor: Any) -> ir.Value:
        tensor.name = self._fresh(name)
        value = ir.Value(
            name=tensor.name,
            const_value=tensor,
            shape=tensor.shape,
            type=ir.TensorType(tensor.dtype),
        )
        self._graph.register_initializer(value)
        return value

    def shaped(
        self, rows: ir.Value, shape: ir.Value, like: ir.Value, name: str, before: ir.Node
    ) -> ir.Value:
        """A Reshape to a shape that was read from `like`, whose axes may be empty.

        Reshape takes 0 for "as before" unless it is told not to, which operator set 13 cannot say.
        Set 14 only adds to set 13, so the other operators mean the same in it.
        """
        if like.shape is not None and all(isinstance(x, int) and x for x in like.shape):
            return self.add("Reshape", [rows, shape], name, before)
        sets = self._graph.opset_imports
        sets[""] = max(sets.get("", 0), _ALLOWZERO_OPSET)
        return self.add("Reshape", [rows, shape], name, before, allowzero=1)

    def ahead_of(self, nodes: Sequence[ir.Node]) -> ir.Node:
        """The last place from which a result reaches all these nodes, in whichever subgraphs."""
        if all(node.graph is nodes[0].graph for node in nodes):
            return nodes[0]
        callers = {g: node for node in self._graph.all_nodes() for g in subgraphs_of(node)}

        def outwards(node: ir.Node) -> list[ir.Node]:
            return [node, *(outwards(callers[node.graph]) if node.graph in callers else ())]

        shared = set.intersection(*({x.graph for x in outwards(node)} for node in nodes))
        return next(node for node in outwards(nodes[0]) if node.graph in shared)

    def rename(self, value: ir.Value, name: str) -> None:
        self._taken.discard(value.name or "")
        value.name = self._fresh(name)

    @contextmanager
    def replacing(self, value: ir.Value, suffix: str | None = None) -> Iterator[Place]:
        """Add nodes right after a tensor's maker. All that read it then read their result instead.

        With a `suffix`, or if it is an output, the result takes its name too.
        """
        maker, uses = value.producer(), list(value.uses())
        assert maker
        graph, place = _graph_of(maker), Place(ir.node("Identity", []), value)
        graph.insert_after(maker, place.before)
        yield place
        graph.remove(place.before)
        for node, position in uses:
            node.replace_input_with(position, place.result)
        if suffix or value.is_graph_output():
            name, new = value.name, place.result
            value.name = self._fresh(f"{name}_{suffix or 'float'}")
            new.name, new.type, new.shape, new.doc_string = (
                name,
                value.type,
                value.shape,
                value.doc_string,
            )
        for position, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[position] = place.result

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        before: ir.Node,
        **attributes: Any,
    ) -> ir.Value:
        name = self._fresh(name)
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)])
        while (label := f"q{next(self._numbers)}") in self._node_names:
            pass
        node.name = label
        _graph_of(before).insert_before(before, node)
        return node.outputs[0]

    def stored_weights(
        self, name: str, steps: NDArray[Any] | Mapped, scales: NDArray[Any]
    ) -> list[ir.Value]:
        """With their scales and zero points. A bias needs none of those."""
        store = self.shared if len(steps.shape) > 1 and self._has_subgraphs else self.constant
        stored = [store(f"{name}_q", steps), self.constant(f"{name}_s", scales)]
        if steps.dtype != np.int32:
            stored.append(self.shared("zeros", np.zeros(scales.shape, steps.dtype)))
        return stored

    def weights(
        self, name: str, stored: Sequence[ir.Value], axis: int | None, before: ir.Node
    ) -> ir.Value:
        attributes = {} if axis is None else {"axis": axis}
        return self.add("DequantizeLinear", stored, f"{name}_dq", before, **attributes)

    def dequantize(
        self, value: ir.Value, name: str, grid: Grid, float_type: str, before: ir.Node
    ) -> ir.Value:
        inputs = [value, *self._parameters(name, grid, float_type)]
        return self.add("DequantizeLinear", inputs, f"{name}_dq", before)

    def round_trip(
        self, value: ir.Value, name: str, grid: Grid, float_type: str, before: ir.Node
    ) -> ir.Value:
        """A copy of the tensor that lies on the grid."""
        parameters = self._parameters(name, grid, float_type)
        stored = self.add("QuantizeLinear", [value, *parameters], f"{name}_q", before)
        return self.add("DequantizeLinear", [stored, *parameters], f"{name}_dq", before)

    def round_trip_all(self, value: ir.Value, name: str, grid: Grid, float_type: str) -> ir.Value:
        """The same, and all that read the tensor now read the copy."""
        with self.replacing(value) as place:
            place.result = self.round_trip(value, name, grid, float_type, place.before)
        return place.result

    def bypass(self, node: ir.Node, value: ir.Value) -> None:
        """Remove a node, and let its input take the place and the name of its output."""
        old = node.outputs[0]
        name, is_output = old.name, old.is_graph_output()
        old.replace_all_uses_with(value, replace_graph_outputs=True)
        _graph_of(node).remove(node, safe=True)
        value.name = name
        if is_output:
            value.type, value.shape = old.type, old.shape

    def _parameters(self, name: str, grid: Grid, float_type: str) -> list[ir.Value]:
        return [
            self.constant(f"{name}_s", np.array(grid.scale, float_type)),
            self.shared("zero", np.array(grid.zero_point, grid.dtype)),
        ]

    def _fresh(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            name, number = f"{wanted}_{number}", number + 1
        self._taken.add(name)
        return name


def _graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph
