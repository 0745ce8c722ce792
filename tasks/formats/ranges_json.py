"""calispan's own ranges file. See docs/formats.md."""

import json
from os import PathLike
from typing import Any

import numpy as np

from calispan.tasks.core.errors import CalispanError, file_errors
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.scales import scale_and_zero_point
from calispan.tasks.core.tensors import Tensor, TensorKey
from calispan.tasks.methods import DTYPES
from calispan.tasks.storage.paths import as_path

FORMAT, VERSION = "calispan-ranges", 1


def encode(ranges: Ranges) -> bytes:
    tensors = []
    for column, (row, usable) in enumerate(zip(ranges.rows(), ranges.usable, strict=True)):
        tensor = ranges.tensors[column]
        row |= {"dtype": tensor.dtype, "rank": tensor.rank, "set": column in ranges.corrected}
        if usable:
            for dtype in DTYPES:
                scale, zero = scale_and_zero_point(row["min"], row["max"], dtype)
                row[dtype] = {"scale": scale, "zero_point": zero}
        else:
            row |= dict.fromkeys(("min", "max", *DTYPES))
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
    with file_errors(path):
        content = as_path(path).read_bytes()
    try:
        document = json.loads(content)
        if (document["format"], document["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {document['format']!r}, version {document['version']!r}")
        return _decode(document)
    except (ValueError, KeyError, TypeError) as error:
        raise CalispanError(
            f"{path}: not a {FORMAT} file of version {VERSION} ({type(error).__name__}: {error}). "
            "Write it again with `calispan ranges --to json`, or upgrade calispan."
        ) from error


def _decode(document: dict[str, Any]) -> Ranges:
    rows = document["tensors"]
    tensors = tuple(
        Tensor(TensorKey.parse(row["key"]), row["name"], row["op_type"], row["dtype"], row["rank"])
        for row in rows
    )
    minima, maxima = (np.array([row[end] for row in rows], np.float32) for end in ("min", "max"))
    corrected = frozenset(column for column, row in enumerate(rows) if row["set"])
    method, options, runs = document["method"], document["options"], document["runs"]
    return Ranges(
        tensors, minima, maxima, method, options, runs, document["model_digest"] or "", corrected
    )
