"""Work out the small tensors that follow from constants alone, and the branches that they decide.

ONNX Runtime computes them, so they have the very values that it would give in the model.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from calispan.tasks.backends.onnx.engine import runtime_errors, start_session
from calispan.tasks.backends.onnx.graph import subgraphs_of
from calispan.tasks.backends.onnx.ir_models import drop_unused, infer_shapes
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


def decide_branches(model: ir.Model, nodes: Nodes) -> None:
    """Exporters branch on ranks and lengths that never change, and copy weights into both sides."""
    count = 0
    while count != (count := sum(node.op_type == "If" for node in model.graph.all_nodes())):
        if not count:
            return
        for value in (value for node in model.graph.all_nodes() for value in node.outputs):
            # Only what follows from the inputs is sure. A declared shape may be an example's.
            value.shape = value.shape if value in model.graph.outputs else None
        infer_shapes(model)
        for node in list(model.graph.all_nodes()):
            if (known := _known_lengths(node)) is not None and not node.outputs[
                0
            ].is_graph_output():
                nodes.make_constant(node.outputs[0], known)
        fold_constants(model, nodes)
        for node in [node for node in model.graph.all_nodes() if node.op_type == "If"][::-1]:
            take_branch(Rewriting(nodes, node))
        drop_unused(model)


def _known_lengths(node: ir.Node) -> NDArray[np.int64] | None:
    """The result of a Shape, or of a Size or a Gather of one, if it is always the same."""
    measure = (
        node.inputs[0].producer() if node.op_type in ("Gather", "Size") and node.inputs[0] else node
    )
    source = (
        measure.inputs[0] if measure and measure.op_type == "Shape" and not measure.domain else None
    )
    if not measure or source is None or source.shape is None or source.is_graph_output():
        return None
    ends = (measure.attributes.get_int(name) for name in ("start", "end"))
    found = np.array([x if isinstance(x, int) else -1 for x in source.shape], np.int64)[
        slice(*ends)
    ]
    if node.op_type == "Size":
        return np.array(found.size, np.int64)
    if node.op_type == "Gather":
        given = node.inputs[1]
        if given is None or (places := given.const_value) is None:
            return None
        found = np.asarray(found[places.numpy()])
    return found if (found >= 0).all() else None


def take_branch(new: Rewriting) -> None:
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
