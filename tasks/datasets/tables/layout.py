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
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    # A spreadsheet pads a title with empty cells, and pandas leaves only its index unnamed.
    full = [x for x in rows if len(x.cells) == usual and 2 * sum(map(bool, x.cells)) > usual]
    full += [x for x in rows[:1] if len(x.cells) == usual and x.cells[-1]]
    named = max(rows, key=lambda row: len(wanted.intersection(map(plain, row.cells))))
    matches = len(wanted.intersection(map(plain, named.cells)))
    header = named if matches else min(full or rows)
    width, below = len(header.cells), [row for row in rows if row.start > header.start]
    fitting = sum(len(row.cells) == width for row in below) / max(1, len(below))
    # One column fits any separator that never occurs. And a header of sentences is likely a row.
    is_split = width > 1 and (matches or header is rows[0] or _has_names(header.cells))
    merit = matches, bool(is_split and (fitting > 0.5 or not below)), fitting
    if not matches and _is_data(header.cells):
        return merit, Layout(separator, header.start, [str(x + 1) for x in range(width)])
    return merit, Layout(separator, header.stop, header.cells)


def _parsed(lines: Sequence[str], separator: str) -> list[_Parsed]:
    """The rows that are not blank."""
    reader, rows, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
    with suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_Parsed(start, reader.line_num, cells))
            start = reader.line_num
    return rows


def _has_names(cells: Sequence[str]) -> bool:
    return all(len(cell.split()) <= 3 and not cell.endswith((".", "!", "?")) for cell in cells)


def _is_data(cells: Sequence[str]) -> bool:
    """pandas numbers the columns that have no name."""
    if [x for x in cells if x] == [str(x) for x in range(sum(map(bool, cells)))] and cells[1:]:
        return False
    is_file = any(cell.lower().endswith(SAMPLE_SUFFIXES) for cell in cells)
    return is_file or all(NUMBER.fullmatch(cell) for cell in cells)
