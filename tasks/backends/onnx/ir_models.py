"""Go between a model's bytes and onnx-ir, which knows no maps, such as ZipMap gives."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from calispan.tasks.backends.onnx.external_data import follow_links
from calispan.tasks.backends.onnx.protos import lay_out, on_opset, runnable
from calispan.tasks.backends.onnx.skeleton import own_extent, skeleton
from calispan.tasks.graph.tensors import TensorKey
from calispan.tasks.models.files import ModelFiles

_NAMES_BY_KEY, _MAPS = "calispan_names", "calispan_maps"


def read_model(loaded: ModelFiles, least_opset: int = 0) -> ir.Model:
    """As laid out. Its large weights are views of the file's bytes."""
    proto, folder = (
        skeleton(loaded.content, loaded.model.file_digest, loaded.model.label),
        loaded.model.path.parent,
    )
    names = lay_out(proto, loaded.model.label).values()
    proto = on_opset(proto, least_opset) if least_opset else runnable(proto)
    folder = follow_links(proto, folder) if loaded.model.weight_files else folder
    maps = {}
    for value in (*proto.graph.output, *proto.graph.value_info):
        if any(x.HasField("map_type") for x in (value.type, value.type.sequence_type.elem_type)):
            maps[value.name] = value.type.SerializeToString()
            value.ClearField("type")
    model = ir.serde.deserialize_model(proto)
    model.meta.update({_NAMES_BY_KEY: names, _MAPS: maps})
    ir.external_data.set_base_dir(model.graph, folder)
    for tensor in proto.graph.initializer:
        if extent := own_extent(tensor):
            dtype, stored = (
                ir.DataType(tensor.data_type),
                memoryview(loaded.content)[extent[0] :][: extent[1]],
            )
            packed = ir.PackedTensor if dtype.bitwidth < 8 else None
            values = np.frombuffer(stored, np.uint8 if packed else dtype.numpy())
            model.graph.initializers[tensor.name].const_value = (
                packed(values, dtype, shape=ir.Shape(tensor.dims), name=tensor.name)
                if packed
                else ir.Tensor(values.reshape(tensor.dims), dtype, name=tensor.name)
            )
    return model


def names_by_key(model: ir.Model) -> dict[TensorKey, str]:
    return dict(model.meta[_NAMES_BY_KEY])


def infer_shapes(model: ir.Model) -> None:
    zipping = [node for node in model.graph if node.op_type == "ZipMap"]
    for node in zipping:  # Inference passes over an operator that it does not know.
        node.op_type = "Unknown"
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in zipping:
        node.op_type = "ZipMap"


def drop_unused(model: ir.Model) -> None:
    """The pass leaves a subgraph's weights, and what only a removed subgraph has read."""
    count = -1
    while count != len(nodes := set(model.graph.all_nodes())):
        count, read = len(nodes), {value for node in nodes for value in node.inputs}
        for value in read:
            for node, position in value.uses() if value is not None else ():
                if node not in nodes:
                    node.replace_input_with(position, None)
        RemoveUnusedNodesPass()(model)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if value not in read and not value.is_graph_output() and not value.is_graph_input():
                del graph.initializers[name]


def serialised(model: ir.Model) -> bytes:
    proto: Any = ir.serde.serialize_model(model)
    for value in proto.graph.output:
        if value.name in model.meta[_MAPS]:
            value.type.ParseFromString(model.meta[_MAPS][value.name])
    return bytes(proto.SerializeToString())
