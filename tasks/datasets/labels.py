"""The labels that come with the data: a table's column, or the subfolders that hold its files."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.support.errors import CalispanError, listing

_YES_OR_NO = {"false": 0, "no": 0, "negative": 0, "true": 1, "yes": 1, "positive": 1}


class Rows(Protocol):
    """A table's, with the labels in the last column."""

    @property
    def label(self) -> str: ...

    @property
    def unit(self) -> str: ...

    @property
    def names(self) -> Sequence[str]: ...

    def read(self, samples: Sequence[int]) -> Any: ...


@dataclass(frozen=True, eq=False)
class ColumnLabels:
    rows: Rows
    pairs: bool
    """Whether the first column is the query of a pair."""

    @property
    def label(self) -> str:
        return self.rows.label

    def texts(self, items: Sequence[int]) -> list[str]:
        return [text for _, text in self._cells(items)]

    def queries(self, items: Sequence[int]) -> list[Any]:
        return [cells[0] if self.pairs else "" for _, cells in self.rows.read(items)]

    def numbers(self, items: Sequence[int], classes: Sequence[str], whole: bool) -> NDArray[Any]:
        """Each is a number or one of the `classes`. With `whole`, it must be a class's number."""
        known, found = _numbered(classes), []
        for place, text in self._cells(items):
            number = known.get(_plain(text), math.nan)
            with suppress(ValueError):
                number = float(text.replace(",", ".")) if math.isnan(number) else number
            number = (
                _YES_OR_NO.get(_plain(text), number)
                if len(classes) < 3 and math.isnan(number)
                else number
            )
            if not math.isfinite(number) or (whole and (number < 0 or number % 1)):
                names = f", or one of {listing(classes, 20)}" if classes else ""
                expected = "the number of a class, from 0" if whole else "a number"
                raise CalispanError(f"{place} is '{text[:60]}'. Expected {expected}{names}.")
            found.append(number)
        return np.array(found, float)

    def _cells(self, items: Sequence[int]) -> list[tuple[str, str]]:
        rows, found = self.rows, []
        for item, (number, cells) in zip(items, rows.read(items), strict=True):
            place = f"{rows.label}: {rows.unit} {number}: '{rows.names[-1]}'"
            if not (text := "" if cells[-1] is None else str(cells[-1]).strip()):
                raise CalispanError(f"{place} is empty. Fill it in, or give --exclude {item}.")
            found.append((place, text))
        return found


@dataclass(frozen=True, eq=False)
class FolderLabels:
    """Each file's class is the subfolder that it is in."""

    label: str
    folders: Sequence[str]

    def texts(self, items: Sequence[int]) -> list[str]:
        return [self.folders[item] for item in items]

    def numbering(self, classes: Sequence[str], count: int | None) -> dict[str, int] | None:
        """By the model's names, by their own numbers, or else in sorted order, as ImageFolder has
        them. `count` is how many classes the model has. None if no way fits it.
        """
        names, known = sorted(set(self.folders)), _numbered(classes)
        if all(_plain(name) in known for name in names):
            return {name: int(known[_plain(name)]) for name in names}
        if count and all(name.isdecimal() and int(name) < count for name in names):
            return {name: int(name) for name in names}
        return {name: i for i, name in enumerate(names)} if len(names) == count else None


def folder_labels(label: str, files: Sequence[str]) -> FolderLabels | None:
    """Only if every file is in a subfolder."""
    if not all("/" in name for name in files):
        return None
    return FolderLabels(label, [name.partition("/")[0] for name in files])


def _numbered(classes: Sequence[str]) -> dict[str, float]:
    """ImageNet's classes each have several names. One that two classes share means neither."""
    found: dict[str, set[int]] = {}
    for number, names in enumerate(classes):
        for name in {names, *names.split(",")}:
            found.setdefault(_plain(name), set()).add(number)
    alone = {name: min(own) for name, own in found.items() if len(own) == 1}
    whole = [_plain(name) for name in classes]
    return alone | {name: i for i, name in enumerate(whole) if whole.count(name) == 1}


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()
