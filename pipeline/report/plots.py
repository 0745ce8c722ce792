"""The diagnostics' plots. None draws more marks, or more labels, as tensors and runs grow."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from calispan.tasks.core.errors import printable
from calispan.tasks.core.runs import Runs, take_columns
from calispan.tasks.core.tensors import Tensor
from calispan.tasks.core.text_table import Row, shortened
from calispan.tasks.diagnostics.convergence import MARGIN, Convergence
from calispan.tasks.diagnostics.outliers import Outliers
from calispan.tasks.diagnostics.risk import Risk
from calispan.tasks.methods import HISTOGRAM_METHODS, METHODS
from calispan.tasks.methods.estimate import estimate

# Okabe and Ito's colours, which stay apart under colour blindness.
_BLUE, _SKY, _RED, _AMBER, _GREY = "#0072b2", "#9fd0ee", "#d55e00", "#e69f00", "#9aa3ab"
_METHOD_COLOURS = ("#000000", _BLUE, "#cc79a7", _RED, "#009e73", _AMBER)
_VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_BARS, _MOST_LABELS, _HISTOGRAM_BARS = 15, 8, 160
_DEPTH = "Tensor, in the model's order"


class Plot(Figure):
    """A figure that shows itself in a notebook, without pyplot's global state."""

    def svg(self) -> bytes:
        # Text is left to the viewer, whose fonts cover more scripts than matplotlib's own.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "calispan"}):
            return self._encoded(format="svg", dpi=150, metadata={"Date": None, "Creator": None})

    def _repr_png_(self) -> bytes:
        return self._encoded(format="png")

    def _encoded(self, **options: Any) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            self.savefig(buffer, **options)
        return buffer.getvalue()


def depth(risk: Risk) -> Plot:
    figure, (axes,) = _figure()
    edges = np.arange(len(risk.flags) + 1) - 0.5
    bands = (("Median run", _BLUE), ("99% of runs", _SKY), ("All runs", _RED))
    for (label, colour), below, above in reversed(list(zip(bands, *risk.widths, strict=True))):
        low, high = np.nan_to_num(-below), np.nan_to_num(above)
        axes.stairs(high, edges, baseline=low, fill=True, color=colour, label=label, linewidth=0)
    usual = risk.widths.width[0]
    if (usual > 0).any():  # Logarithmic, or one wide tensor would flatten all the others.
        linear = 10 ** np.floor(np.log10(np.quantile(usual[usual > 0], 0.1)))
        axes.set_yscale("symlog", linthresh=linear)
        _plain_numbers(axes.yaxis)
    axes.use_sticky_edges = False
    axes.set(xlabel=_DEPTH, ylabel="Range", xlim=edges[[0, -1]])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure)
    return figure


def tensors(risk: Risk) -> Plot:
    columns = risk.ranking[:_MOST_BARS]
    figure, (axes,) = _figure(height=1.2 + 0.24 * len(columns))
    places = np.arange(len(columns))
    series = [("To the rarest 1% of samples", risk.sample_bits, _RED)]
    if not np.isnan(risk.value_bits).all():
        series.append(("To the rarest 0.01% of values", risk.value_bits, _BLUE))
    height = 0.8 / len(series)
    for i, (label, lost, colour) in enumerate(series):
        middles = places - 0.4 + (i + 0.5) * height
        axes.barh(middles, np.nan_to_num(lost[columns]), height, color=colour, label=label)
    axes.set_yticks(places, [_label(risk.whole.tensors[c], 36) for c in columns], **_VERBATIM)
    axes.set(xlabel="Bits lost, of 8", ylim=(len(columns) - 0.5, -0.5))
    axes.set_xlim(0, max(2, axes.get_xlim()[1]))
    axes.grid(False, axis="y")
    _legend(figure)
    return figure


def outliers(found: Outliers, runs: Runs) -> Plot:
    figure, (axes,) = _figure()
    indices, finite = runs.indices, np.isfinite(found.stretch)
    top = max(3, 2 * found.stretch[finite].max(initial=1))
    stretch = np.where(finite, found.stretch, top)
    size = float(np.clip(300 / len(runs) ** 0.5, 1.5, 16))
    axes.scatter(indices, stretch, size, _GREY, linewidths=0, rasterized=True, label="Samples")
    if len(places := found.places):
        axes.scatter(indices[places], stretch[places], 28, _RED, rasterized=True, label="Outliers")
    for place in places[:_MOST_LABELS]:
        text = f"{indices[place]}{'' if finite[place] else ' (infinite)'}"
        axes.annotate(text, (indices[place], stretch[place]), (5, 3), textcoords="offset points")
    axes.set(xlabel="Sample", ylabel="Times the usual range, at worst", yscale="log")
    axes.set_ylim(0.9, top * 1.3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _plain_numbers(axes.yaxis)
    _legend(figure)
    return figure


def convergence(found: Convergence) -> Plot:
    figure, (widths, clipping) = _figure(columns=2)
    sizes = [point["runs"] for point in found.curve]
    for axes, key, label, colour in (
        (widths, "median_width", "Median tensor", _BLUE),
        (widths, "slowest_width", "Slowest tenth", _SKY),
        (clipping, "clipped", "At all", _AMBER),
        (clipping, "clipped_badly", f"By over {MARGIN:.0%} of a range", _RED),
    ):
        axes.plot(sizes, [point[key] for point in found.curve], ".-", color=colour, label=label)
    for axes, title in (
        (widths, "Share of the final range"),
        (clipping, "Held-out runs that clip"),
    ):
        axes.set_xlim(0.8, max(10, found.runs * 1.2))
        axes.set(xlabel="Samples used", ylabel=title, xscale="log", ylim=(0, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _plain_numbers(axes.xaxis)
        axes.legend(frameon=False)
    return figure


def drift(rows: Sequence[Row], runs: Runs) -> Plot:
    figure, (shift, clipping) = _figure(columns=2)
    position = {str(tensor.key): i for i, tensor in enumerate(runs.tensors)}
    size = float(np.clip(200 / len(rows) ** 0.5, 5, 24))
    titles = {"shift": "Shift, as a share of the range", "clipped": "Other runs that clip badly"}
    for axes, (key, title) in zip((shift, clipping), titles.items(), strict=True):
        for drifted, label, colour in ((False, "Steady", _GREY), (True, "Drifted", _RED)):
            part = [row for row in rows if row["drifted"] == drifted]
            x, y = [position[row["key"]] for row in part], [row[key] or 0 for row in part]
            axes.scatter(x, y, size, colour, linewidths=0, label=label if axes is shift else None)
        axes.set(xlabel=_DEPTH, ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    shift.set_ylim(np.array([-1, 1]) * max(0.2, *np.abs(shift.get_ylim())))
    clipping.set_ylim(-0.005, max(0.1, clipping.get_ylim()[1]))
    _legend(figure)
    return figure


def histogram(runs: Runs, column: int) -> Plot:
    """Of all values if they were counted, or else of each run's extremes."""
    one = take_columns(runs, [column], [runs.tensors[column]])
    figure, (axes,) = _figure(height=2.9)
    if one.histograms:
        lower, upper, counts = one.histograms.distribution(0, -np.inf, np.inf)
    else:
        ends = np.concatenate([one.minima, one.maxima]).astype(float)
        lower, counts = np.unique(ends[np.isfinite(ends)], return_counts=True)
        upper = lower
    if len(counts):
        axes.stairs(*_even_bars(lower, upper, counts), fill=True, color=_GREY, linewidth=0)
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.5)
        _plain_numbers(axes.yaxis)
    methods = [name for name in METHODS if one.histograms or name not in HISTOGRAM_METHODS]
    for i, (method, colour) in enumerate(zip(methods, _METHOD_COLOURS, strict=False)):
        ranges = estimate(one, METHODS[method]())
        if ranges.usable[0]:
            # Each method has its own height, since their clip points often coincide.
            points, height = [ranges.minima[0], ranges.maxima[0]], 0.95 - 0.07 * i
            style = {"color": colour, "transform": axes.get_xaxis_transform(), "linewidth": 1.3}
            axes.plot(np.repeat(points, 2), [0, height, height, 0], label=method, **style)
    axes.set_title(_label(one.tensors[0], 80), loc="left", fontsize=10, **_VERBATIM)
    axes.set(xlabel="Value", ylabel="Values" if one.histograms else "Runs' extremes")
    if axes.lines:
        figure.legend(loc="outside right center", frameon=False)
    return figure


def _even_bars(lower: Any, upper: Any, counts: Any) -> tuple[Any, Any]:
    """Spread each bin over the bars that it covers, or wide bins would look like a comb."""
    margin = (upper[-1] - lower[0]) * 1e-6 or max(1, abs(lower[0]))
    edges = np.linspace(lower[0] - margin, upper[-1] + margin, _HISTOGRAM_BARS + 1)
    totals = np.cumsum(counts)
    steps = np.column_stack([totals - counts, totals]).ravel()
    return np.diff(np.interp(edges, np.column_stack([lower, upper]).ravel(), steps)), edges


def _figure(height: float = 3.2, columns: int = 1) -> tuple[Plot, Any]:
    figure = Plot(figsize=(9.5, height), layout="constrained")
    panels = figure.subplots(1, columns, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e9ec")
        axes.set_axisbelow(True)
    return figure, panels


def _legend(figure: Plot) -> None:
    figure.legend(loc="outside upper right", ncols=3, frameon=False)


def _plain_numbers(axis: Any) -> None:
    """Logarithmic axes would use TeX, which a viewer's fonts set badly."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
    low, high = axis.get_view_interval()
    if low > 0 and high < 10 * low:
        axis.set_minor_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    else:
        axis.set_minor_formatter(NullFormatter())


def _label(tensor: Tensor, width: int) -> str:
    """A name that is cut may no longer be unique, so it gains the key."""
    name = printable(tensor.label)
    return name if len(name) <= width else f"{shortened(name, width)} ({tensor.key})"
