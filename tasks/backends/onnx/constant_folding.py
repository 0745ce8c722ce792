"""Work out the small tensors that follow from constants alone, and the branches that they decide.

ONNX Runtime computes them, so they have the very values that it would give in the model.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import helper

from calispan.tasks.backends.onnx.engine import runtime_errors, start_session
from calispan.tasks.backends.onnx.graph import subgraphs_of
from calispan.tasks.backends.onnx.nodes import Nodes
from calispan.tasks.backends.onnx.rewriting import Rewriting

_SMALL_BYTES = 2**14
_NOT_FIXED = ("Random", "Bernoulli", "Multinomial", "Dropout")


def fold_constants(model: ir.Model, nodes: Nodes) -> None:
    stored: dict[ir.Value, Any] = {}
    made: dict[ir.Value, ir.Node] = {}
    for node in model.graph.all_nodes():
        given = {x: x.const_value for x in node.inputs if x is not None and x not in made}
        plain = not (node.domain or subgraphs_of(node) or node.op_type.startswith(_NOT_FIXED))
        if plain and all(x is not None and x.nbytes <= _SMALL_BYTES for x in given.values()):
            stored |= given
            made |= {value: node for value in node.outputs if value.name}
    wanted = [value for value in made if not value.is_graph_output()]
    if not wanted:
        return
    graph = helper.make_graph(
        [ir.serde.serialize_node(node) for node in dict.fromkeys(made.values())],
        "constants",
        [],
        [helper.make_empty_tensor_value_info(value.name or "") for value in wanted],
        [
            ir.serde.serialize_tensor(ir.tensor(x.numpy(), name=value.name))
            for value, x in stored.items()
        ],
    )
    sets = [helper.make_opsetid("", model.opset_imports[""])]
    proto = helper.make_model(graph, opset_imports=sets, ir_version=model.ir_version)
    with runtime_errors():
        results = start_session(proto, Path(), optimise=False).run(None, {})
    for value, found in zip(wanted, results, strict=True):
        if (
            isinstance(found, np.ndarray)
            and found.nbytes <= _SMALL_BYTES
            and found.dtype.kind != "O"
        ):
            nodes.make_constant(value, found)


def decided_branch(new: Rewriting) -> None:
    """An If on a constant gives way to the branch that it takes."""
    if (condition := new.constant(0)) is None or new.node.graph is None:
        return
    branch = new.attributes["then_branch" if condition.item() else "else_branch"]
    results, inner = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        del branch.initializers[value.name]
        new.node.graph.register_initializer(value)
    branch.remove(inner)
    new.node.graph.insert_before(new.node, inner)
    new.finish(*(new.op("Identity", value) for value in results))
