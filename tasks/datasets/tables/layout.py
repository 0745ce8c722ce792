"""Where a text table's header is, and what separates its cells."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from calispan.tasks.datasets.media import SAMPLE_SUFFIXES

_SEPARATORS = "\t;,|"  # A comma is the likeliest to stand inside a cell, so it loses a tie.
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


class Layout(NamedTuple):
    separator: str
    lines_above: int
    """The first row of data."""
    names: list[str]


class _Parsed(NamedTuple):
    start: int
    stop: int
    cells: list[str]
    """Without the empty ones at its end."""
    padded: int
    """How many it has with those."""


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_layout(lines: Sequence[str], wanted: Sequence[str]) -> Layout:
    """The separator is the one under which most rows have the header's width."""
    readings = (_reading(lines, separator, set(map(plain, wanted))) for separator in _SEPARATORS)
    return max(readings, key=lambda each: each[0])[1]


def _reading(
    lines: Sequence[str], separator: str, wanted: set[str]
) -> tuple[tuple[float, ...], Layout]:
    if not (rows := _parsed(lines, separator)):
        return (0,), Layout(separator, 0, [])
    words = {name for name in wanted if not NUMBER.fullmatch(name)}  # Data can match a number.
    named = max(rows, key=lambda row: len(words.intersection(map(plain, row.cells))))
    matches = len(words.intersection(map(plain, named.cells)))
    header = named if matches else _first_full(rows)
    width, below = len(header.cells), [row for row in rows if row.start > header.start]
    fitting = sum(len(row.cells) <= width <= row.padded for row in below) / max(1, len(below))
    # One column fits any separator that never occurs. And a header of sentences is likely a row.
    is_split = width > 1 and (matches or header is rows[0] or _has_names(header.cells))
    merit = matches, bool(is_split and (fitting > 0.5 or not below)), fitting
    if not matches and _is_data(header.cells, by_number=bool(wanted - words)):
        return merit, Layout(separator, header.start, [str(x + 1) for x in range(width)])
    return merit, Layout(separator, header.stop, header.cells)


def _first_full(rows: Sequence[_Parsed]) -> _Parsed:
    """A title fills fewer cells than the rows do, or else stands apart from the names below it."""
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    first, *rest = [row for row in rows if len(row.cells) >= usual]
    if rest[1:] and first.stop < rest[0].start and rest[0].stop == rest[1].start:
        is_header = _has_names(rest[0].cells) and not any(map(NUMBER.fullmatch, rest[0].cells))
        return rest[0] if is_header else first
    return first


def _parsed(lines: Sequence[str], separator: str) -> list[_Parsed]:
    """The rows that are not blank."""
    reader, rows, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
    with suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                width = max(place for place, cell in enumerate(cells, 1) if cell)
                rows.append(_Parsed(start, reader.line_num, cells[:width], len(cells)))
            start = reader.line_num
    return rows


def _has_names(cells: Sequence[str]) -> bool:
    return all(len(cell.split()) <= 3 and not cell.endswith((".", "!", "?")) for cell in cells)


def _is_data(cells: Sequence[str], by_number: bool) -> bool:
    """`by_number` says that the user has given a column so. pandas numbers its own from 0."""
    filled = list(filter(None, cells))
    if filled[1:] and filled == [str(x) for x in range(len(filled))]:
        return False
    is_file = any(cell.lower().endswith(SAMPLE_SUFFIXES) for cell in filled)
    return is_file or (any if by_number else all)(map(NUMBER.fullmatch, filled))
