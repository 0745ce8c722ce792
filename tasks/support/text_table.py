"""Rows as a table for a terminal or a notebook, with users' names kept as text."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from calispan.tasks.support.errors import printable

Row = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]
_WIDEST = 70  # Converters join the names of fused operators into hundreds of characters.
_NOTEBOOK_ROWS = 30


def number(value: Any) -> float | None:
    """A cell's value. None stands for one that is unknown."""
    return None if math.isnan(value) else float(value)


def text_table(rows: Rows, digits: int = 6) -> str:
    return _table(rows, "simple", digits) if rows else "(none)"


def html_table(title: str, rows: Rows) -> str:
    table = _table(rows[:_NOTEBOOK_ROWS], "html", 6) if rows else ""
    rest = f"<p>and {len(rows) - _NOTEBOOK_ROWS:,} more</p>" if rows[_NOTEBOOK_ROWS:] else ""
    return notebook_html(f"<p><b>{escape(printable(title))}</b></p>{table}{rest}")


def notebook_html(markup: str) -> str:
    """The classes keep Jupyter from typesetting a name with dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def filled_columns(rows: Rows) -> dict[str, bool]:
    """The columns that hold anything, and whether each holds numbers."""
    keys = [key for key in rows[0] if any(row[key] not in ("", None) for row in rows)]
    return {key: any(type(row[key]) in (int, float) for row in rows) for key in keys}


def cell_text(value: object, digits: int) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e6 else f"{value:.{digits}g}"
    return printable(str(value))


def shortened(name: str, width: int) -> str:
    """Cut from the middle, since both ends of a tensor's name tell it from its neighbours."""
    if len(name) <= width:
        return name
    return f"{name[: width // 2]}\N{HORIZONTAL ELLIPSIS}{name[-((width - 1) // 2) :]}"


def _table(rows: Rows, style: str, digits: int) -> str:
    from tabulate import tabulate

    columns = filled_columns(rows)
    cells = [[shortened(cell_text(row[key], digits), _WIDEST) for key in columns] for row in rows]
    alignment = ["right" if numeric else "left" for numeric in columns.values()]
    titles = [key.replace("_", " ") for key in columns]
    return tabulate(cells, titles, style, disable_numparse=True, colalign=alignment)
