"""Get the operators that onnx's version converter refuses past it."""

from typing import Any

from onnx import TensorProto, defs, helper

from calispan.tasks.backends.onnx.layout import nested, opset_of

_HIDDEN = "calispan.hidden"
_GROUP_NORM_BY_CHANNEL, _RESIZE_WITHOUT_TF = 21, 13
# That mode's coordinates are half a pixel after those of half_pixel.
_SHIFTED_ROUNDING = {b"floor": b"round_prefer_ceil", b"round_prefer_floor": b"ceil"}


def hide_from_converter(proto: Any, wanted: int) -> None:
    """Each gives way to an equal form if there is one. Any other stays as ONNX Runtime knows it."""
    opset = opset_of(proto)
    for graph in list(nested(proto.graph)):
        for position in reversed(range(len(graph.node))):
            node = graph.node[position]
            if node.domain:
                continue
            if node.op_type == "GroupNormalization" and opset < _GROUP_NORM_BY_CHANNEL <= wanted:
                nodes = _group_norm(node)
                del graph.node[position]
                for each in reversed(nodes):
                    graph.node.insert(position, each)
            elif not defs.has(node.op_type, opset):  # As its optimiser writes LayerNormalization.
                node.domain = _HIDDEN
            elif node.op_type == "Resize" and opset < _RESIZE_WITHOUT_TF <= wanted:
                _resize(node)
    proto.opset_import.append(helper.make_opsetid(_HIDDEN, 1))


def restore_hidden(proto: Any) -> None:
    for node in (node for graph in nested(proto.graph) for node in graph.node):
        if node.domain == _HIDDEN:
            node.ClearField("domain")
    del proto.opset_import[[x.domain for x in proto.opset_import].index(_HIDDEN)]


def _group_norm(node: Any) -> list[Any]:
    """Its scale and bias have an entry for each group, as an instance norm of the groups has."""
    (data, *parameters), name = node.input, node.output[0]
    own = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    grouped = helper.make_tensor("", TensorProto.INT64, [3], [0, own["num_groups"], -1])
    steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
        ("Constant", [], "/grouped", {"value": grouped}),
        ("Reshape", [data, f"{name}/grouped"], "/groups", {}),
        (
            "InstanceNormalization",
            [f"{name}/groups", *parameters],
            "/normed",
            {"epsilon": own.get("epsilon", 1e-5)},
        ),
        ("Shape", [data], "/shape", {}),
        ("Reshape", [f"{name}/normed", f"{name}/shape"], "", {}),
    ]
    return [helper.make_node(op, given, [name + end], **more) for op, given, end, more in steps]


def _resize(node: Any) -> None:
    own = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    if own.get("coordinate_transformation_mode") != b"tf_half_pixel_for_nn":
        return
    rounding = _SHIFTED_ROUNDING.get(own.get("nearest_mode", b"round_prefer_floor"))
    if rounding and own.get("mode", b"nearest") == b"nearest":
        own |= {"coordinate_transformation_mode": b"half_pixel", "nearest_mode": rounding}
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*each) for each in own.items())
    else:
        node.domain = _HIDDEN
