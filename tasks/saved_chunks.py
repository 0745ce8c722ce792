"""Finished chunks that workers save, so that a killed job can go on from them."""

import re
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.errors import file_errors
from calispan.tasks.runs import TABLES, Runs

_NAME = re.compile(r"(\d+)-(\d+)\.npz")


@dataclass(frozen=True)
class SavedChunks:
    """A folder with one file per chunk, named by the rows that it fills."""

    folder: Path

    def save(self, rows: range, runs: Runs) -> Runs:
        arrays = {name: runs.arrays[name] for name in TABLES}
        self._write(
            f"{rows.start}-{rows.stop}.npz", {**arrays, "files": runs.arrays["file"].astype(str)}
        )
        return runs

    def restore(self, blank: Runs) -> Iterator[tuple[range, Runs]]:
        """Each readable chunk that overlaps no earlier one; tries may differ in chunk size."""
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.iterdir()))
        end = 0
        for start, stop in sorted((int(match[1]), int(match[2])) for match in matches):
            arrays = self._read(f"{start}-{stop}.npz") if start >= end else None
            if arrays:
                end = stop
                arrays["file"] = arrays.pop("files")
                arrays["sample"] = blank.samples[start:stop]
                yield range(start, stop), Runs(blank.tensors, arrays)

    def _write(self, name: str, arrays: Mapping[str, Any]) -> None:
        partial = self.folder / f".{uuid.uuid4().hex}.npz"
        with file_errors(self.folder.parents[1], "write"):
            try:
                np.savez(partial, **arrays)
                partial.replace(self.folder / name)
            finally:
                partial.unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, NDArray[Any]] | None:
        """None if a machine died before the file reached the disk; the zip's checksums tell."""
        try:
            with (self.folder / name).open("rb") as file:
                return dict(np.load(file))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None
