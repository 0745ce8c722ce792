"""A model without its large weights, which stay in the file's bytes instead of being copied.

Parsing a protobuf copies all of it, and so does serialising it for a session. In the skeleton, each
large initializer is external data that points into the file itself.
"""

import threading
import uuid
from typing import Any

from onnx import external_data_helper

from calispan.tasks.backends.onnx.protos import parse

OWN_FILE = f"calispan-{uuid.uuid4().hex}"
"""A name that no model can have chosen for a file of its own."""
_LARGE_BYTES, _MOST_KEPT, _PROBE_BYTES = 2**16, 8, 64
_kept: dict[str, bytes] = {}
_lock = threading.Lock()


def skeleton(content: bytes, digest: str, label: str) -> Any:
    with _lock:
        stripped = _kept.pop(digest, None) or _stripped(content, label)
        if len(stripped) < len(content) // 4:
            _kept[digest] = stripped
        if len(_kept) > _MOST_KEPT:
            del _kept[next(iter(_kept))]
    return parse(stripped, label)


def own_extent(tensor: Any) -> tuple[int, int] | None:
    """The offset and length of this initializer in the file, if the skeleton left it there."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if entries.get("location") != OWN_FILE:
        return None
    return int(entries["offset"]), int(entries["length"])


def _stripped(content: bytes, label: str) -> bytes:
    if len(content) < _LARGE_BYTES:
        return content
    proto, position = parse(content, label), 0
    for tensor in proto.graph.initializer:
        raw = tensor.raw_data
        start = _find(content, raw, position) if len(raw) >= _LARGE_BYTES else -1
        if start >= 0:
            external_data_helper.set_external_data(tensor, OWN_FILE, start, len(raw))
            tensor.ClearField("raw_data")
            position = start + len(raw)
    return bytes(proto.SerializeToString())


def _find(content: bytes, raw: bytes, position: int) -> int:
    """Weights come in the order of the file, so the first place tried is nearly always right."""
    start = content.find(raw[:_PROBE_BYTES], position)
    return start if content.startswith(raw, max(start, 0)) else content.find(raw, position)
