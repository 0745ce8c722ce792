"""The labels that come with the data: a table's column, or the subfolders that hold its files."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.support.errors import BadSampleError, CalispanError, listing

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test"}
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

    def queries(self, items: Sequence[int]) -> NDArray[np.int64]:
        """A number for each, which is the same for pairs with the same first text."""
        texts = (str(cells[0]) if self.pairs else "" for _, cells in self.rows.read(items))
        digests = (hashlib.blake2b(text.encode(), digest_size=7).digest() for text in texts)
        return np.fromiter(map(int.from_bytes, digests), np.int64, len(items))

    def numbers(self, items: Sequence[int], classes: Sequence[str], whole: bool) -> NDArray[Any]:
        """Each is a number or one of the `classes`. With `whole`, it must be a class's number."""
        known = (_YES_OR_NO if len(classes) < 3 else {}) | _numbered(classes)
        found = np.empty(len(items))
        for row, (place, text) in enumerate(self._cells(items)):
            found[row] = number = known.get(_plain(text), _number(text))
            if not math.isfinite(number) or (whole and (number < 0 or number % 1)):
                names = f", or one of {listing(classes, 20)}" if classes else ""
                expected = f"the number of a class, from 0{names}" if whole else f"a number{names}"
                others = " For other labels, give a --metric, such as rmse or wer." * whole
                raise CalispanError(f"{place} is '{text[:60]}'. Expected {expected}.{others}")
        return found

    def _cells(self, items: Sequence[int]) -> Iterator[tuple[str, str]]:
        rows = self.rows
        for item, (number, cells) in zip(items, rows.read(items), strict=True):
            place = f"{rows.label}: {rows.unit} {number}: '{rows.names[-1]}'"
            if not (text := "" if cells[-1] is None else str(cells[-1]).strip()):
                raise BadSampleError(f"{place} is empty. Fill it in, or give --exclude {item}.")
            yield place, text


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
            return {name: known[_plain(name)] for name in names}
        if count and all(name.isdecimal() and int(name) < count for name in names):
            return {name: int(name) for name in names}
        are_classes = len(names) == count and not _SPLITS.issuperset(map(_plain, names))
        return {name: i for i, name in enumerate(names)} if are_classes else None


def folder_labels(label: str, files: Sequence[str]) -> FolderLabels | None:
    """Only if every file is in a subfolder."""
    if not all("/" in name for name in files):
        return None
    return FolderLabels(label, [name.partition("/")[0] for name in files])


def _numbered(classes: Sequence[str]) -> dict[str, int]:
    """ImageNet's classes each have several names. One that two classes share means neither."""
    found: dict[str, set[int]] = {}
    for number, names in enumerate(classes):
        for name in {names, *names.split(",")}:
            found.setdefault(_plain(name), set()).add(number)
    alone = {name: min(own) for name, own in found.items() if len(own) == 1}
    whole = [_plain(name) for name in classes]
    return alone | {name: i for i, name in enumerate(whole) if whole.count(name) == 1}


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return math.nan


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()
