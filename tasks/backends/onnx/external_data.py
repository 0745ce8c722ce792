"""Weights that lie in other files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from calispan.tasks.backends.onnx.skeleton import OWN_FILE, own_extent
from calispan.tasks.storage.paths import is_remote, read_range
from calispan.tasks.support.errors import file_errors
from calispan.tasks.support.mapped import LARGE_BYTES, mapped_file

ALIGNMENT = 2**12
"""A runtime maps weights best if they start on a page."""


def locations(proto: Any) -> list[Any]:
    """Each entry that names a file."""
    entries = (entry for tensor in stored_tensors(proto) for entry in tensor.external_data)
    return [entry for entry in entries if entry.key == "location"]


def follow_links(proto: Any, folder: Path) -> Path:
    """Name the files by where they really are, and return the folder that the names start from.

    ONNX Runtime and onnx refuse links, which is all that a Hugging Face cache shows.
    """
    if is_remote(folder):  # They cannot read from a bucket at all.
        take_in(proto, folder)
        return Path()
    entries = [x for x in locations(proto) if x.value != OWN_FILE]
    targets = [(folder / entry.value).resolve() for entry in entries]
    common = Path(os.path.commonpath([target.parent for target in targets] or [folder]))
    for entry, target in zip(entries, targets, strict=True):
        entry.value = str(target.relative_to(common))
    return common


def take_in(proto: Any, folder: Path) -> None:
    """Move the weights into the model itself."""
    for tensor in stored_tensors(proto):
        if tensor.external_data and not own_extent(tensor):
            put_inside(tensor, bytes(external_bytes(tensor, folder)))


def external_bytes(tensor: Any, folder: Path) -> memoryview:
    """Mapped, if they are on a disk."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    path, start = folder / place["location"], int(place.get("offset", 0))
    length = int(place["length"]) if "length" in place else None
    with file_errors(path):
        if is_remote(path) or (length or 0) < LARGE_BYTES:
            return memoryview(read_range(path, start, length))
        return mapped_file(path)[start:][:length]


def put_inside(tensor: Any, content: bytes) -> None:
    tensor.raw_data = content
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def point_to(tensor: Any, file: str, offset: int, length: int) -> None:
    tensor.ClearField("external_data")
    for key, value in {"location": file, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def stored_tensors(proto: Any) -> Iterator[Any]:
    yield from _in_graph(proto.graph)
    for function in proto.functions:
        yield from _in_attributes(function.attribute_proto)
        yield from _in_attributes(x for node in function.node for x in node.attribute)


def _in_graph(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    yield from (x for each in graph.sparse_initializer for x in (each.values, each.indices))
    yield from _in_attributes(x for node in graph.node for x in node.attribute)


def _in_attributes(attributes: Iterable[Any]) -> Iterator[Any]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _in_graph(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
