"""Each sample's class, from a file or an array, as a measure of a classifier's outputs."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calispan.tasks.storage.paths import as_path, is_path, read_small
from calispan.tasks.support.errors import CalispanError, file_errors, plural

LabelsLike = str | PathLike[str] | ArrayLike
_EXPECTED = "Expected each sample's class, as a whole number from 0."


@dataclass(frozen=True, eq=False)
class Accuracy:
    """1 if the first output picks the sample's class, and 0 if not."""

    label: str
    classes: NDArray[np.int64]
    """For each sample; or for each of its rows, where a model takes batches of a fixed size."""
    threshold: float = 0.0
    """Above which a single score means class 1."""

    def __call__(self, sample: int, outputs: list[NDArray[Any]]) -> float:
        rows = zip(self._rows(outputs[0]), np.ravel(self.classes[sample]), strict=True)
        return float(np.mean([self._is_right(sample, *row) for row in rows]))

    def _rows(self, scores: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(scores, self.classes.shape[1]) if self.classes.ndim > 1 else [scores]

    def _is_right(self, sample: int, scores: NDArray[Any], wanted: int) -> float:
        if scores.size == 1 and scores.dtype.kind != "f":
            return float(scores.item() == wanted)
        if not scores.size or scores.size != max(scores.shape, default=1):
            raise CalispanError(
                f"{self.label}: labels need one score per class in the first output, but its "
                f"shape is {scores.shape}. In Python, give metric= instead."
            )
        if wanted >= (count := max(2, scores.size)):
            raise CalispanError(
                f"{self.label}: sample {sample} has class {wanted}, but the model's classes are "
                f"0 to {count - 1}. Number them from 0."
            )
        return float(self._picked(scores) == wanted)

    def _picked(self, scores: NDArray[Any]) -> int:
        if scores.size > 1:
            return int(scores.argmax())
        return int(scores.item() > self.threshold if scores.dtype.kind == "f" else scores.item())

    def by_chance(
        self, shares: Mapping[int, float], _sample: int, outputs: list[NDArray[Any]]
    ) -> float:
        """How often the class that it picks is the label of any sample."""
        scores = self._rows(outputs[0])[0]
        if len(shares) == 1:  # Then no order of the labels could be wrong.
            return 1 / max(2, scores.size)
        return shares.get(self._picked(scores), 0.0)


def read_labels(labels: LabelsLike, samples: int, dataset: str, whole: bool) -> NDArray[Any]:
    """`samples` counts all that the dataset holds, chosen or not. Classes must be `whole`."""
    is_file = is_path(labels)
    label = str(labels) if is_file else "labels"
    values = _read(as_path(labels)) if is_file else np.asarray(labels)
    if values.dtype.kind not in "biuf" or not values.ndim or values.size != len(values):
        raise CalispanError(f"{label}: holds {values.dtype} {values.shape}. {_EXPECTED}")
    values = values.ravel().astype(float)
    odd = np.flatnonzero(~((values >= 0) & (values < 2**53) & (values == np.floor(values))))
    odd = odd if whole else np.flatnonzero(~np.isfinite(values))
    if len(odd):
        raise CalispanError(f"{label}: sample {odd[0]} has class {values[odd[0]]:g}. {_EXPECTED}")
    if len(values) != samples:
        raise CalispanError(
            f"{label}: has {plural(len(values), 'label')}, but {dataset} has "
            f"{plural(samples, 'sample')}. Give one for each, also for those that are left out."
        )
    return values


def _read(path: Path) -> NDArray[Any]:
    content = read_small(path, "a list of labels")
    try:
        with file_errors(path):
            if path.suffix.lower() == ".npy":
                return np.lib.format.read_array(io.BytesIO(content))
            lines = content.decode("utf-8-sig").splitlines()
    except (ValueError, EOFError) as error:
        raise CalispanError(
            f"{path}: not a .npy file of numbers, nor UTF-8 text. {_EXPECTED}"
        ) from error
    classes = []
    for number, line in enumerate(lines, 1):
        try:
            if cell := line.strip(" \t\"',;\N{NO-BREAK SPACE}"):
                classes.append(float(cell))
        except ValueError:
            raise CalispanError(
                f"{path}: line {number} is '{line[:60]}'. {_EXPECTED} Put one on each line, "
                "and nothing else."
            ) from None
    return np.array(classes)
