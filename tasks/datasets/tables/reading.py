"""Read a CSV, TSV, JSON Lines or Parquet file, one row at a time.

Text goes through the standard library, which knows each row's line and refuses a stray quote.
PyArrow's reader joins every row after such a quote into one cell, without a word.
"""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from calispan.tasks.datasets.tables.layout import Layout, find_layout
from calispan.tasks.storage.paths import open_binary
from calispan.tasks.support.errors import CalispanError, file_errors, one_line, plural, require

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".xlsx", ".xls")
_FIRST_ROWS, _LONGEST_LINE = 100, 2**24
Row = tuple[int, Sequence[Any]]
"""With its number in the file."""


class Table(NamedTuple):
    path: Path
    names: list[str]
    rows: Callable[[Sequence[int]], Iterator[Row]]
    """From the places of some columns, to their cells in each row that is not blank."""
    unit: str = "line"
    separator: str = ""
    length: int | None = None
    """How many rows it has, if the file says so."""

    def first_rows(self) -> list[Sequence[Any]]:
        return [cells for _, cells in islice(self.rows(range(len(self.names))), _FIRST_ROWS)]


def is_empty(cell: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell


def open_table(path: Path, wanted: Sequence[str]) -> Table:
    """The `wanted` names help to find the header."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls"):
        raise CalispanError(f"{path}: is a workbook. Save its sheet as CSV, in UTF-8.")
    if suffix in (".parquet", ".pq"):
        with _parquet(path) as file:
            names, length = file.schema_arrow.names, file.metadata.num_rows
        return Table(path, names, partial(_parquet_rows, path), "row", length=length)
    if suffix in (".jsonl", ".ndjson", ".json"):
        names = list({key: None for _, x in islice(_records(path), _FIRST_ROWS) for key in x})
        return Table(path, names, partial(_json_rows, path, names))
    layout = find_layout(list(islice(_lines(path), _FIRST_ROWS)), wanted)
    quoting = csv.QUOTE_MINIMAL if _is_quoted(path, layout) else csv.QUOTE_NONE
    rows = partial(_csv_rows, path, layout, quoting)
    return Table(path, layout.names, rows, separator=layout.separator)


def _lines(path: Path) -> Iterator[str]:
    try:
        with file_errors(path), io.TextIOWrapper(open_binary(path), "utf-8-sig") as file:
            for line in iter(partial(file.readline, _LONGEST_LINE), ""):
                if "\0" in line:
                    raise UnicodeError
                if len(line) == _LONGEST_LINE:
                    raise CalispanError(f"{path}: has a line of over 16 MB. Put one row on each.")
                yield line
    except UnicodeError:
        raise CalispanError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def _reader(path: Path, layout: Layout, quoting: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    lines, separator = islice(_lines(path), layout.lines_above, None), layout.separator
    return csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )


def _is_quoted(path: Path, layout: Layout) -> bool:
    """Between tabs, some programs quote cells, and others leave a text's own quotes as they are."""
    if layout.separator != "\t":
        return True
    with suppress(csv.Error):
        rows = _reader(path, layout, csv.QUOTE_MINIMAL)
        # Two stray quotes can pair up, and take the rows between them for one cell.
        return not any("\t" in x and "\n" in x for cells in rows for x in cells)
    return False


def _csv_rows(path: Path, layout: Layout, quoting: Any, places: Sequence[int]) -> Iterator[Row]:
    reader, width = _reader(path, layout, quoting), len(layout.names)
    line = layout.lines_above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise CalispanError(
                        f"{path}: line {line} has {plural(len(cells), 'cell')}, but the table has "
                        f"{plural(width, 'column')}. Complete the row, or put a cell that holds "
                        f"{layout.separator!r} in double quotes."
                    )
                yield line, [cells[place] for place in places]
            line = layout.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise CalispanError(
            f"{path}: line {line} has a quote that does not close its cell ({error}). Put the "
            'whole cell in quotes, and write each quote inside it as "".'
        ) from error


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            record = None
            with suppress(ValueError, RecursionError):
                record = json.loads(line)
            if not isinstance(record, dict):
                raise CalispanError(
                    f"{path}: line {number} is not a JSON object. Put one on each line, as in "
                    '{"text": "..."}, with nothing between them.'
                )
            yield number, record


def _json_rows(path: Path, names: Sequence[str], places: Sequence[int]) -> Iterator[Row]:
    for number, record in _records(path):
        if not all(map(is_empty, record.values())):
            yield number, [record.get(names[place]) for place in places]


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    with file_errors(path), open_binary(path) as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except arrow.ArrowException as error:
            raise CalispanError(
                f"{path}: not a Parquet file, or a damaged one ({one_line(error)}). Write it again."
            ) from error


def _parquet_rows(path: Path, places: Sequence[int]) -> Iterator[Row]:
    with _parquet(path) as file:
        names = [file.schema_arrow.names[place] for place in places]
        batches = file.iter_batches(256, columns=names, use_threads=False)
        rows = (x for batch in batches for x in batch.to_pylist())
        yield from enumerate(([row[name] for name in names] for row in rows), 1)
