"""calispan's own ranges file. See docs/formats.md."""

import json
from dataclasses import replace
from os import PathLike
from typing import Any, Literal

import msgspec
import numpy as np

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.graph.tensors import Tensor, TensorKey
from calispan.tasks.schemes.scheme import ACTIVATIONS
from calispan.tasks.storage.paths import as_path, read_small
from calispan.tasks.support.errors import CalispanError

FORMAT, VERSION = "calispan-ranges", 1


class _Row(msgspec.Struct):
    key: str
    name: str
    op_type: str
    dtype: str
    rank: int
    min: float | None
    max: float | None
    set: bool

    def __post_init__(self) -> None:
        ends = [end for end in (self.min, self.max) if end is not None]
        if ends and not (ends[1:] and -float(FLT_MAX) <= ends[0] <= ends[1] <= float(FLT_MAX)):
            raise ValueError(
                f"{self.name or self.key} has the range {self.min} to {self.max}; expected finite "
                "min <= max, or null for both"
            )


class _Document(msgspec.Struct):
    format: Literal["calispan-ranges"]
    version: Literal[1]
    model_digest: str | None
    runs: int
    method: str
    options: dict[str, Any]
    tensors: list[_Row]


def encode(ranges: Ranges) -> bytes:
    tensors = []
    for column, (row, usable) in enumerate(zip(ranges.rows(), ranges.usable, strict=True)):
        tensor = ranges.tensors[column]
        row |= {"dtype": tensor.dtype, "rank": tensor.rank, "set": column in ranges.corrected}
        if usable:
            for dtype, each in ACTIVATIONS.items():
                _, scale, zero = replace(each, like_one=True).grid(row["min"], row["max"])
                row[dtype] = {"scale": scale, "zero_point": zero}
        else:
            row |= dict.fromkeys(("min", "max", *ACTIVATIONS))
        tensors.append(row)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "model_digest": ranges.model_digest or None,
        "runs": ranges.runs,
        "method": ranges.method,
        "options": dict(ranges.options),
        "tensors": tensors,
    }
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


def read_ranges(path: str | PathLike[str]) -> Ranges:
    """Read the file that `export_ranges(..., to="json")` writes.

    Args:
        path: That file.
    """
    content = read_small(as_path(path), "a ranges file")
    try:
        return _decode(msgspec.convert(json.loads(content), _Document))
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise CalispanError(
            f"{path}: not a {FORMAT} file of version {VERSION}: {reason}. Correct it, write it "
            "again with `calispan ranges --to json`, or upgrade calispan."
        ) from error


def _decode(document: _Document) -> Ranges:
    rows = document.tensors
    tensors = tuple(
        Tensor(TensorKey.parse(x.key), x.name, x.op_type, x.dtype, x.rank) for x in rows
    )
    minima, maxima = np.array([(x.min, x.max) for x in rows], np.float32).reshape(-1, 2).T
    corrected = frozenset(column for column, row in enumerate(rows) if row.set)
    origin = document.method, document.options, document.runs, document.model_digest or ""
    return Ranges(tensors, minima, maxima, *origin, corrected)
