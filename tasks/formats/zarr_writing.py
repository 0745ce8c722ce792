"""Write a run store aside: whole, or only what an append adds to one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calispan.tasks.core.runs import ORIGINS, Runs
from calispan.tasks.core.statistic import Variable
from calispan.tasks.core.stream import Stream, block_rows, rows_of
from calispan.tasks.formats.matching import merge_streams
from calispan.tasks.formats.zarr_io import write_group
from calispan.tasks.formats.zarr_store import BY_RUN, TENSOR_COLUMNS, VERSION, Stored
from calispan.tasks.storage.paths import for_zarr
from calispan.tasks.storage.sharing import relative_column, shareable
from calispan.tasks.support.errors import file_errors
from calispan.tasks.support.threads import in_threads

GROWS = "grows"
"""The attribute that marks a staged store as holding only what is new."""
_CELLS_PER_CHUNK = 2**21
Spread = Callable[[Callable[[range], None], Sequence[range]], object]
"""Calls the function on each of these blocks of rows, wherever it likes."""


def write(runs: Stream, path: Path, spread: Spread = in_threads) -> None:
    write_group(path, write_arrays(runs, path, spread))


def append(runs: Stream, existing: Path, path: Path, spread: Spread = in_threads) -> None:
    """A store with other columns, or with chunks of another height, is written out anew."""
    stored = Stored(existing)
    joined = merge_streams([stored.stream(), runs], [str(existing), "this job"])
    height = block_rows(len(stored.tensors))
    fits = all(stored.array(name).chunks[0] == height for name in BY_RUN)
    if fits and joined.head.tensors == stored.tensors:
        found = write_arrays(joined, path, spread, stored.count - stored.count % height)
        write_group(path, {**found, GROWS: True})
    else:
        write(joined, path, spread)


def write_arrays(
    runs: Stream, path: Path, spread: Spread = in_threads, start: int | None = None
) -> dict[str, Any]:
    """Returns the root attributes that make them count. With `start`, only from that row on."""
    head, coordinates = runs.head, [*ORIGINS, *TENSOR_COLUMNS]
    height = block_rows(len(head.tensors))
    empty = _by_run(rows_of(head, range(0)))
    arrays = {name: _create(path, name, like, runs.count, height) for name, like in empty.items()}
    blocks = [range(x, min(x + height, runs.count)) for x in range(start or 0, runs.count, height)]
    spread(_BlockWriter(runs.read, arrays, path), blocks)
    rows = [(t.label, str(t.key), *t[1:]) for t in head.tensors]
    for field, name in enumerate(("tensor", *TENSOR_COLUMNS) if start is None else ()):
        values = np.array([row[field] for row in rows], np.int32 if name == "rank" else object)
        _store(path, name, Variable(("tensor",), values))
    for statistic in runs.totals.values():
        for name, variable in statistic.variables(head.tensors).items():
            _store(path, name, variable)
            if variable.is_coordinate and name not in variable.dimensions:
                coordinates.append(name)
    return {
        "calispan_format": "runs",
        "calispan_version": VERSION,
        "finished": True,
        "runs": runs.count,
        "coordinates": " ".join(coordinates),
        **dict.fromkeys(runs.totals, True),
        **(
            {"recordings": [shareable(x, path.parent) for x in head.recordings]}
            if head.recordings
            else {}
        ),
    }


@dataclass(frozen=True)
class _BlockWriter:
    """Each block is one whole chunk of every array, so a chunk has one writer."""

    read: Callable[[range], Runs]
    arrays: Mapping[str, Any]
    path: Path

    def __call__(self, rows: range) -> None:
        with file_errors(self.path, "write"):
            for name, variable in _by_run(self.read(rows)).items():
                values = variable.values
                if name in ("dataset", "file"):
                    values = relative_column(values, self.path.parent)
                self.arrays[name][rows.start : rows.stop] = _storable(values)


def _by_run(runs: Runs) -> dict[str, Variable]:
    found = {name: Variable(("run",), runs.origins[name]) for name in ORIGINS}
    for statistic in runs.statistics.values():
        found |= statistic.variables(runs.tensors)
    return found


def _storable(values: Any) -> Any:
    """File names need not be valid UTF-8."""
    if values.dtype != object:
        return values
    distinct = set(values.tolist())
    if all(map(str.isascii, distinct)):
        return values
    clean = {x: x.encode(errors="backslashreplace").decode() for x in distinct}
    return np.array(list(map(clean.get, values)), object)


def _store(path: Path, name: str, variable: Variable) -> None:
    values = variable.values
    width = int(np.prod([max(1, length) for length in values.shape[1:]]))
    height = max(1, min(len(values), _CELLS_PER_CHUNK // width))
    _create(path, name, variable, len(values), height)[...] = _storable(values)


def _create(path: Path, name: str, like: Variable, length: int, height: int) -> Any:
    import zarr
    from zarr.codecs import ZstdCodec

    values = like.values
    return zarr.create_array(
        for_zarr(path / name),
        shape=(length, *values.shape[1:]),
        dtype=str if values.dtype == object else values.dtype,
        chunks=(height, *(max(1, each) for each in values.shape[1:])),
        compressors=ZstdCodec(level=1, checksum=True),
        dimension_names=like.dimensions,
        config={"write_empty_chunks": True},
    )
