"""What static and hybrid layers have in common: their given weights, their bias, and tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calispan.tasks.backends.onnx.apply_edits import Editor
from calispan.tasks.backends.onnx.fused_forms import gather_integers
from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.graph.edits import Edits, LayerEdit
from calispan.tasks.schemes.format import QuantizedWeight
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.targets.recipe import Decision, Reason, Recipe

_LARGEST_ADDEND = 1e3


@dataclass(frozen=True)
class LayerWriting:
    editor: Editor
    graph: Graph
    edits: Edits
    recipe: Recipe
    integer: dict[str, str]
    """The scheme of each operator that has been written so far."""

    def given(self, operator: Operator) -> QuantizedWeight | None:
        """The integers that the steps have chosen."""
        return self.edits.layers.get(operator.name, LayerEdit()).quantized

    def write_table(self, node: ir.Node, operator: Operator, name: str) -> None:
        table, given = self.graph.constants[name], self.edits.tables.get(operator.name)
        gather_integers(self.editor.nodes, node, name, table, operator.axis, given)

    def with_addend(
        self, node: ir.Node, operator: Operator, bias: NDArray[Any] | None, channels: int
    ) -> NDArray[Any] | None:
        """A MatMul's bias is an Add after it. Inside the kernel, it needs no pass of its own."""
        graph, readers, (result,) = self.graph, self.graph.readers[operator.name], node.outputs
        if node.op_type != "MatMul" or len(readers) != 1 or result.is_graph_output():
            return bias
        (add,), given = readers, [x for x in readers[0].inputs if x != operator.name]
        addend = graph.constants.get(given[0]) if add.kind is Kind.ADD and given else None
        if addend is None or addend.shape != (channels,) or addend.dtype != np.float32:
            return bias
        is_free = self.recipe.operators.get(add.name, Decision(FLOAT)).reason is Reason.NOT_SELECTED
        is_small = abs(addend).max() < _LARGEST_ADDEND
        if not (is_free and is_small and add.subgraph == operator.subgraph):
            return bias
        self.editor.nodes.bypass(result.consumers()[0], result)
        self.integer[add.name] = self.integer[operator.name]
        return addend if bias is None else np.asarray(addend + bias)
