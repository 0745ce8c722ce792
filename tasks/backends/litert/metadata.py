"""The scaling of pixels that a .tflite states in its metadata, as MediaPipe's models do.

Its schema ships only with large packages, so the few fields are found by their numbers.
"""

import struct
from contextlib import suppress
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from calispan.tasks.models.model import Pixels

_SUBGRAPHS, _INPUTS, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _NORMALIZATION = 0, 1, 1
_MEAN, _STD = 0, 1


def stated_pixels(tree: Any) -> Pixels:
    """Of the first input. Metadata that is damaged says nothing."""
    with suppress(struct.error, IndexError, TypeError, ValueError):
        (entry,) = (x for x in tree.metadata or () if x.name == b"TFLITE_METADATA")
        content = bytes(tree.buffers[entry.buffer].data)
        root = Table(content, struct.unpack_from("<I", content)[0])
        for unit in _tables(_tables(_tables(root, _SUBGRAPHS)[0], _INPUTS)[0], _PROCESS_UNITS):
            if unit.GetSlot(_slot(_OPTIONS_TYPE), 0, number_types.Uint8Flags) == _NORMALIZATION:
                options = Table(content, unit.Indirect(unit.Pos + unit.Offset(_slot(_OPTIONS))))
                return Pixels(_floats(options, _MEAN), _floats(options, _STD))
    return Pixels()


def _slot(field: int) -> int:
    return 4 + 2 * field


def _tables(table: Any, field: int) -> list[Any]:
    offset = table.Offset(_slot(field))
    places = (table.Vector(offset) + 4 * i for i in range(offset and table.VectorLen(offset)))
    return [Table(table.Bytes, table.Indirect(place)) for place in places]


def _floats(table: Any, field: int) -> tuple[float, ...] | None:
    offset = table.Offset(_slot(field))
    return (
        tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist())
        if offset
        else None
    )
