"""The results that workers save, so that a killed job can go on from them."""

import io
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calispan.tasks.core.statistic import Arrays
from calispan.tasks.storage.paths import (
    delete_file,
    files_under,
    is_file,
    is_remote,
    make_folder,
    put,
)
from calispan.tasks.support.errors import InterruptedJobError, file_errors
from calispan.tasks.support.threads import parse_npy

_NAME = re.compile(r"(\d+)-(\d+)\.npz")
_TIED = "tied.npz"


@dataclass(frozen=True)
class SavedParts:
    """A folder with one file per part, named by the rows that it covers."""

    folder: Path
    label: str
    """The output that messages name."""

    def save(self, rows: range, part: Arrays) -> None:
        self._write(self._path(rows), part)

    def has(self, rows: range) -> bool:
        with file_errors(self.label):
            return is_file(self._path(rows))

    def load(self, rows: range) -> Arrays:
        with file_errors(self.label):
            part = read_arrays(self._path(rows))
        if part is None:
            raise InterruptedJobError(
                f"{self.label}: part of this job's saved work vanished while it ran. "
                "Make sure that nothing else removes files there."
            )
        return part

    def drop(self, parts: Iterable[range]) -> None:
        with file_errors(self.label, "write"):
            for rows in parts:
                delete_file(self._path(rows))

    def tie(self, rows: Iterable[int]) -> None:
        """These rows share one total, so if any of them is lost, all must be done again."""
        self._write(self.folder / _TIED, {"rows": np.fromiter(rows, np.int64)})

    def settle(self, count: int) -> list[range]:
        """The parts to go on from, in order. Damaged and overlapping ones are removed."""
        with file_errors(self.label, "write"):
            return self._settle(count)

    def _settle(self, count: int) -> list[range]:
        make_folder(self.folder)
        names = list(map(_NAME.fullmatch, files_under(self.folder)))
        # Widest first, since a merge may have been killed before it removed its parts.
        found = sorted((range(int(m[1]), int(m[2])) for m in names if m), key=len, reverse=True)
        covered, kept = np.zeros(count, bool), set()
        for rows in found:
            free = rows.stop <= count and not covered[rows.start : rows.stop].any()
            if free and read_arrays(self._path(rows)) is not None:
                covered[rows.start : rows.stop] = True
                kept.add(rows)
        tied = self.folder / _TIED
        broken = is_file(tied) and not ((x := read_arrays(tied)) and covered[x["rows"]].all())
        self.drop(rows for rows in found if broken or rows not in kept)
        if broken:
            delete_file(tied)
        return [] if broken else sorted(kept, key=lambda rows: rows.start)

    def _path(self, rows: range) -> Path:
        return self.folder / f"{rows.start}-{rows.stop}.npz"

    def _write(self, path: Path, arrays: Arrays) -> None:
        with file_errors(self.label, "write"):
            put(path, lambda file: np.savez(file, **arrays))  # type: ignore[arg-type]


def read_arrays(path: Path) -> Arrays | None:
    """None if a machine died before the file reached the disk; the zip's checksums tell."""
    try:
        file = io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")
    except FileNotFoundError:
        return None
    with file, suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        return parse_npy(lambda stream: dict(np.load(stream)), file)
    return None
