"""Draw a Chart with matplotlib, for a notebook."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from calispan.pipeline.report.chart import Axis, Chart, Series

_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_KEYS = 5


class Plot(Figure):
    """A figure that shows itself in a notebook, without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw(*charts: Chart) -> Plot:
    """Side by side."""
    figure = Plot(figsize=(9.5, 0.3 + max(x.height for x in charts) / 100), layout="constrained")
    for axes, chart in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e9ec")
        axes.set_axisbelow(True)
        axes.set_title(chart.title, loc="left", fontsize=10, **_VERBATIM)
        drawn = [each for each in chart.series if len(each.x)]
        for position, series in enumerate(drawn):
            _add(axes, series, position, len(drawn))
        _lay_out(axes, "x", chart.x, any((np.asarray(each.x) > 0).any() for each in drawn))
        _lay_out(axes, "y", chart.y, any((np.asarray(each.y) > 0).any() for each in drawn))
        if drawn[1:]:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(charts) == 1 else {}
            axes.legend(frameon=False, **place)
    return figure


def _add(axes: Any, series: Series, position: int, count: int) -> None:
    x, y = (np.where(np.isfinite(values), values, np.nan) for values in (series.x, series.y))
    style = {"color": series.colour, "label": series.label}
    match series.kind:
        case "line":
            axes.plot(x, y, ".-" if len(x) < 60 else "-", **style)
        case "rule":
            axes.plot(x, y, "--", linewidth=1, **style)
        case "dots":
            axes.scatter(x, y, np.clip(300 / len(x) ** 0.5, 5, 24), linewidths=0, **style)
        case "area":
            axes.fill_between(x, y, step="mid", linewidth=0, alpha=0.7, **style)
        case "bars":
            axes.barh(
                y - 0.4 + (position + 0.5) * 0.8 / count, np.nan_to_num(x), 0.8 / count, **style
            )
        case "bracket":
            axes.plot(x, y, transform=axes.get_xaxis_transform(), linewidth=1.3, **style)


def _lay_out(axes: Any, name: str, wanted: Axis, has_positive: bool) -> None:
    axis = getattr(axes, f"{name}axis")
    axis.set_label_text(wanted.label)
    if wanted.names:
        axis.set_ticks(range(len(wanted.names)), wanted.names, **_VERBATIM)
        axis.grid(False)
        axis.set_inverted(True)
    elif wanted.keys:
        step = -(-len(wanted.keys) // _MOST_KEYS)
        axis.set_ticks(range(0, len(wanted.keys), step), wanted.keys[::step])
    elif wanted.scale == "log" and has_positive:
        axes.set(**{f"{name}scale": "log"})
        # The default would use TeX, which a viewer's fonts set badly.
        plain = FuncFormatter(lambda value, _: f"{value:,.8g}")
        low, high = axis.get_view_interval()
        axis.set_major_formatter(plain)
        axis.set_minor_formatter(plain if high < 10 * low else NullFormatter())
    elif wanted.scale == "percent":
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif wanted.scale == "count":
        axis.set_major_locator(MaxNLocator(integer=True))
    if wanted.least_end is not None:
        low, high = axis.get_view_interval()
        axes.set(**{f"{name}lim": (min(low, 0), max(high, wanted.least_end))})
