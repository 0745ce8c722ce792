"""Some columns of a table, copied to a scratch file so that any row can be read by its number."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from calispan.tasks.datasets.source import fingerprint_files
from calispan.tasks.datasets.tables.reading import Row, Table, is_empty
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import BadSampleError, CalispanError, file_errors

_EXTENT = struct.Struct("<qq")


@dataclass(frozen=True, eq=False)
class Rows:
    path: Path
    label: str
    names: Sequence[str]
    unit: str
    count: int
    """Of the whole table. With a limit, only the first rows are copied."""
    folder: Path
    scratch: object
    """The folder lasts as long as this does."""
    only: Sequence[int] | None = None
    held: Mapping[int, Row] | None = None

    def read(self, samples: Sequence[int]) -> Iterator[Row]:
        if self.held is not None:
            yield from (self.held[sample] for sample in samples)
            return
        with (
            file_errors(self.folder),
            (self.folder / "index").open("rb") as index,
            (self.folder / "rows").open("rb") as rows,
        ):
            for sample in samples:
                index.seek(sample * _EXTENT.size)
                if not (extent := index.read(_EXTENT.size)):
                    raise CalispanError(f"{self.label}: sample {sample} is beyond the --limit.")
                start, length = _EXTENT.unpack(extent)
                rows.seek(start)
                yield msgspec.msgpack.decode(rows.read(length))

    def filled(self, samples: Sequence[int], width: int) -> Iterator[tuple[str, Sequence[Any]]]:
        """Each row's place in words, and its first cells. No cell is empty, not even the label."""
        for sample, (number, cells) in zip(samples, self.read(samples), strict=True):
            for name, cell in zip(self.names, cells, strict=True):
                if is_empty(cell):
                    raise self.bad(sample, f"{self.unit} {number}", f"'{name}' is empty")
            yield f"{self.unit} {number}", cells[:width]

    def bad(self, sample: int, place: str, problem: str) -> BadSampleError:
        return BadSampleError(
            f"{self.label}: {place}: {problem}. Correct that row, or give --exclude {sample}."
        )

    def narrow(self, samples: Sequence[int]) -> "Rows":
        return replace(self, only=samples)

    def fingerprint(self, width: int) -> str:
        return fingerprint_files([self.path], *self.names[:width])

    def __getstate__(self) -> dict[str, Any]:
        """A task's rows go with it only if it leaves this process, so workers need no table."""
        if self.only is None:
            return vars(self)
        return {**vars(self), "held": dict(zip(self.only, self.read(self.only), strict=True))}


def spooled(table: Table, places: Sequence[int], limit: int | None) -> Rows:
    scratch, rows, count = Scratch(), table.rows(places), 0
    with (
        file_errors(scratch.folder, "write"),
        (scratch.folder / "index").open("wb") as index,
        (scratch.folder / "rows").open("wb") as file,
    ):
        start, encode = 0, msgspec.msgpack.Encoder(enc_hook=str).encode
        for row in islice(rows, limit):
            try:
                length = file.write(encode(row))
            except (OverflowError, UnicodeError) as error:
                raise CalispanError(
                    f"{table.path}: {table.unit} {row[0]} has a value that is neither text nor a "
                    f"number of 64 bits ({error}). Correct that row."
                ) from error
            index.write(_EXTENT.pack(start, length))
            start, count = start + length, count + 1
    count = count + sum(1 for _ in rows) if table.length is None else table.length
    if not count:
        raise CalispanError(f"{table.path}: has no rows. Put the samples below a header.")
    names, path = [table.names[place] for place in places], table.path
    return Rows(path.absolute(), str(path), names, table.unit, count, scratch.folder, scratch)
