"""Make edits to a float ONNX model."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calispan.tasks.backends.onnx.graph import read_model
from calispan.tasks.core.graph import Edits
from calispan.tasks.core.model import Loaded


def edit(prepared: Loaded, edits: Edits) -> bytes:
    model = read_model(prepared)
    values = ir.convenience.create_value_mapping(model.graph)
    for name, array in edits.constants.items():
        old = values[name]
        if old.is_initializer():
            old.const_value = ir.tensor(array, name=name)
        elif not old.is_graph_output():
            old.name = f"{name}/replaced"
            new = ir.val(name, const_value=ir.tensor(array, name=name))
            model.graph.register_initializer(new)
            old.replace_all_uses_with(new)
    return finished(model)


def finished(model: ir.Model) -> bytes:
    RemoveUnusedNodesPass()(model)
    return bytes(ir.serde.serialize_model(model).SerializeToString())
