"""Chart: a plot as plain data. A page draws it with Plotly, and a notebook with matplotlib."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from calispan.tasks.support.errors import printable
from calispan.tasks.support.text_table import Row, shortened

# Okabe and Ito's colours, which stay apart under colour blindness, on white and on black.
BLUE, SKY, RED, AMBER = "#0072b2", "#56b4e9", "#d55e00", "#e69f00"
GREEN, PINK, GREY = "#009e73", "#cc79a7", "#8b949e"
_LONGEST_TICK, _PIXELS_PER_BAR = 34, 22


@dataclass(frozen=True)
class Axis:
    label: str
    scale: Literal["linear", "log", "percent", "count"] = "linear"
    names: Sequence[str] = ()
    """For the places 0, 1, 2 and so on, from the top."""
    least_end: float | None = None
    """It runs from zero to at least this, so that a small figure looks small."""
    keys: Sequence[str] = ()
    """For an axis of tensors, the key at each place. Some of them label it, as in the tables."""


@dataclass(frozen=True)
class Series:
    kind: Literal["line", "dots", "area", "bars", "bracket", "rule"]
    """An area has a step at each x. Bars lie flat. A bracket's y is a share of the height."""
    label: str
    colour: str
    x: Any
    y: Any
    notes: Sequence[str] = ()
    """Shown on pointing at each mark."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    series: Sequence[Series] = field(default_factory=list)
    height: int = 300

    def to_dict(self) -> dict[str, Any]:
        drawn = (each for each in self.series if len(each.x))
        series = [{**vars(each), "x": _short(each.x), "y": _short(each.y)} for each in drawn]
        return {**vars(self), "x": asdict(self.x), "y": asdict(self.y), "series": series}


def depth_axis(keys: Iterable[object]) -> Axis:
    return Axis("Tensor, in the model's order", keys=list(map(str, keys)))


def rule(label: str, y: float, x: Sequence[int]) -> Series:
    """A dashed line at the height of a bar, across these places."""
    ends = np.array([min(x), max(x)] if len(x) else [], int)
    return Series("rule", label, GREY, ends, np.full(len(ends), y))


def bar_chart(
    title: str, caption: str, x: Axis, names: Sequence[str], bars: Mapping[str, tuple[str, Any]]
) -> Chart:
    """`bars` has each series' colour and values, by its label."""
    places, notes = np.arange(len(names)), list(map(printable, names))
    series = [
        Series("bars", label, colour, np.array(values, float), places, notes)
        for label, (colour, values) in bars.items()
    ]
    y = Axis("", names=[shortened(name, _LONGEST_TICK) for name in notes])
    return Chart(title, caption, x, y, series, 130 + _PIXELS_PER_BAR * len(names))


def tensor_label(row: Row) -> str:
    """A name that is cut may no longer be unique, so it gains the key."""
    name = printable(row["name"] or row["key"])
    return name if len(name) <= _LONGEST_TICK else f"{name} ({row['key']})"


def tensor_note(row: Row) -> str:
    """What pointing at its mark shows."""
    return f"{printable(row['name'])} ({row['key']})" if row["name"] else str(row["key"])


def _short(values: Any) -> list[float | None]:
    """Four digits are finer than a screen. An index keeps all of its own."""
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return list(array.tolist())
    known = array[np.isfinite(array)].astype(float)
    narrow = len(known) > 1 and np.ptp(known) < 0.1 * np.abs(known).max()
    form = "%.7g" if narrow else "%.4g"
    return [float(form % x) if x - x == 0 else None for x in array.tolist()]
