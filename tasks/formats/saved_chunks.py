"""Finished chunks that workers save, so that a killed job can go on from them."""

import re
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import file_errors
from calispan.tasks.core.runs import TABLES, Runs
from calispan.tasks.statistics.histograms import Histograms

_NAME = re.compile(r"(\d+)-(\d+)\.npz")
_SUM = "histograms.npz"


@dataclass(frozen=True)
class SavedChunks:
    """A folder with one file per chunk, named by the rows that it fills.

    A chunk's histograms are large, so they wait in a second file until they are added to a sum.
    """

    folder: Path

    def save(self, rows: range, runs: Runs) -> Runs:
        if runs.histograms:
            self._write(_name(rows, ".counts"), vars(runs.histograms))
        arrays = {name: runs.arrays[name] for name in TABLES}
        self._write(_name(rows), {**arrays, "files": runs.arrays["file"].astype(str)})
        return runs

    def chunks(self) -> list[range]:
        """They may overlap, since tries may differ in chunk size."""
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.iterdir()))
        return [range(*ends) for ends in sorted((int(m[1]), int(m[2])) for m in matches)]

    def load(self, rows: range, blank: Runs) -> Runs | None:
        arrays, counts = self._read(_name(rows)), self._read(_name(rows, ".counts"))
        if not arrays:
            return None
        arrays["file"] = arrays.pop("files")
        arrays["sample"] = blank.samples[rows.start : rows.stop]
        return Runs(blank.tensors, arrays, Histograms(**counts) if counts else None)

    def save_sum(self, total: Histograms, chunks: Sequence[range]) -> None:
        """Replace these chunks' own histograms by their sum."""
        self._write(_SUM, {**vars(total), "chunks": [(r.start, r.stop) for r in chunks]})
        summed = {_name(rows, ".counts") for rows in chunks}
        with file_errors(self.folder.parents[1], "write"):
            for path in self.folder.glob("*.counts.npz"):
                if path.name in summed:
                    path.unlink()

    def load_sum(self) -> tuple[Histograms, list[range]]:
        arrays = self._read(_SUM)
        if not arrays:
            return Histograms.empty(), []
        chunks = [range(*ends) for ends in arrays.pop("chunks").tolist()]
        return Histograms(**arrays), chunks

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


def _name(rows: range, part: str = "") -> str:
    return f"{rows.start}-{rows.stop}{part}.npz"
