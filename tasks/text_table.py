"""Rows as an aligned table, with users' names kept as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from calispan.tasks.errors import printable

_WIDEST = 70  # Converters join the names of fused operators into hundreds of characters.


def text_table(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return "(none)"
    headers = [key for key in rows[0] if any(row[key] not in ("", None) for row in rows)]
    cells = [[_cell(row[key]) for key in headers] for row in rows]
    numeric = [any(isinstance(row[key], int | float) for row in rows) for key in headers]
    alignment = ["right" if number else "left" for number in numeric]
    titles = [header.replace("_", " ") for header in headers]
    return tabulate(cells, titles, disable_numparse=True, colalign=alignment)


def shortened(name: str, width: int) -> str:
    """Cut from the middle, since both ends of a tensor's name tell it from its neighbours."""
    if len(name) <= width:
        return name
    return f"{name[: width // 2]}\N{HORIZONTAL ELLIPSIS}{name[-((width - 1) // 2) :]}"


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else shortened(printable(str(value)), _WIDEST)
