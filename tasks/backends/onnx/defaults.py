"""Inputs that have a default value, which is an initializer of the same name."""

from collections.abc import Sequence
from typing import Any

from calispan.tasks.backends.onnx.external_data import take_in
from calispan.tasks.backends.onnx.protos import parse
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import file_errors

_OVERRIDABLE_FROM_IR = 4  # Before, every initializer had to be listed as an input.


def optional_inputs(proto: Any) -> list[Any]:
    stored = {tensor.name for tensor in proto.graph.initializer}
    listed = proto.graph.input if proto.ir_version >= _OVERRIDABLE_FROM_IR else ()
    return [value for value in listed if value.name in stored]


def without_defaults(content: bytes, names: Sequence[str]) -> bytes:
    """They go last, so that the keys of the other inputs stay the same."""
    proto = parse(content, "the model")
    graph = proto.graph
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in names:
            del graph.initializer[position]
    graph.input.sort(key=lambda value: value.name in names)
    return bytes(proto.SerializeToString())


def with_defaults(content: bytes, original: Model) -> bytes:
    if not original.overridden:
        return content
    with file_errors(original.label):
        before = parse(original.path.read_bytes(), original.label)
    take_in(before, original.path.parent)
    proto, order = parse(content, "the model"), [value.name for value in before.graph.input]
    defaults = (x for x in before.graph.initializer if x.name in original.overridden)
    proto.graph.initializer.extend(defaults)
    proto.graph.input.sort(key=lambda value: order.index(value.name))
    return bytes(proto.SerializeToString())
