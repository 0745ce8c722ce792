"""Rewriting: put a few nodes in the place of one."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.nodes import Nodes

Operand = ir.Value | NDArray[Any] | list[int] | None


class Rewriting:
    """New tensors are named after the old node's first output."""

    def __init__(self, nodes: Nodes, node: ir.Node, kept: Collection[str] = ()) -> None:
        self.kept = kept
        """The tensors that must stay."""
        self.node, self._nodes, self._name = node, nodes, node.outputs[0].name
        self.attributes: dict[str, Any] = {x.name: x.value for x in node.attributes.values()}

    def given(self, count: int) -> list[ir.Value | None]:
        """The node's first inputs, with None for those that it leaves out."""
        return [*self.node.inputs, *[None] * count][:count]

    def constant(self, position: int) -> NDArray[Any] | None:
        value = self.given(position + 1)[position]
        stored = None if value is None else ir.convenience.get_const_tensor(value)
        return None if stored is None else stored.numpy()

    def op(self, op_type: str, *inputs: Operand, name: str = "", **attributes: Any) -> ir.Value:
        """An array becomes a constant, and so does a list, as int64."""
        name = f"{self._name}/{name or op_type}"
        values = [
            self._nodes.constant(
                f"{name}/{i}", np.asarray(x, np.int64 if isinstance(x, list) else None)
            )
            if isinstance(x, list | np.ndarray)
            else x
            for i, x in enumerate(inputs)
        ]
        while values and values[-1] is None:
            values.pop()
        return self._nodes.add(op_type, values, name, self.node, **attributes)

    def outputs(self, first: ir.Value, count: int, domain: str = "") -> list[ir.Value]:
        """All results of the node that `op` made, which gets that many and that domain."""
        node = first.producer()
        assert node
        node.domain = domain
        node.resize_outputs(count)
        for position, value in enumerate(node.outputs[1:], 1):
            self._nodes.rename(value, f"{first.name}_{position}")
        return list(node.outputs)

    def finish(self, *results: ir.Value | None) -> None:
        """These take the places and the names of the old node's outputs."""
        names = {}
        for old, new in zip(self.node.outputs, results, strict=False):
            if new is not None and old.name:
                new.type, new.shape, names[new] = old.type, old.shape, old.name
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        assert self.node.graph is not None
        self.node.graph.remove(self.node, safe=True)
        for value, name in names.items():
            value.name = name
