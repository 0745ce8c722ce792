"""The charts of one tensor: its extremes over the samples, its histogram and its channels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.pipeline.report.chart import (
    AMBER,
    BLUE,
    GREEN,
    GREY,
    PINK,
    RED,
    SKY,
    Axis,
    Chart,
    Series,
)
from calispan.pipeline.report.overview_charts import sample_axis
from calispan.pipeline.report.thinning import thinned, thinning_note
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.channels import channel_widths
from calispan.tasks.methods import HISTOGRAM_METHODS, METHODS
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.statistics.histograms import Distribution
from calispan.tasks.support.errors import printable
from calispan.tasks.support.text_table import shortened

_METHOD_COLOURS = (SKY, BLUE, PINK, RED, GREEN, AMBER)
_OTHER = "The other recording"
_MOST_BARS, _LONGEST_TITLE = 160, 80


@dataclass(frozen=True, eq=False)
class TensorCharts:
    runs: Runs
    outliers: NDArray[np.bool_]
    most_marks: int = 1000
    """For each series."""
    other: Runs | None = None
    """A second recording of the same tensors."""

    def of(self, column: int) -> list[Chart]:
        charts = [self.extremes(column), self.histogram(column)]
        return [*charts, self.channels(column)] if "per_channel" in self.runs.statistics else charts

    def channels(self, column: int) -> Chart:
        found = self.runs.channels_at(column)
        count = len(found.minima)
        shown = thinned(channel_widths(found), np.arange(count), self.most_marks)
        ends: dict[str, tuple[str, Any]] = {
            "Maximum": (BLUE, found.maxima),
            "Mean": (GREY, found.means),
            "Minimum": (SKY, found.minima),
        }
        series = [
            Series("dots", label, colour, shown, y[shown]) for label, (colour, y) in ends.items()
        ]
        caption = (
            "One scale has to cover them all, so a few wide channels cost the others their steps."
        )
        caption += thinning_note(len(shown), count)
        return Chart(
            self._title("Channels of", column),
            caption,
            Axis("Channel", "count"),
            Axis("Value"),
            series,
        )

    def extremes(self, column: int) -> Chart:
        ends = _ends(self.runs, column)
        kinds = [(*kind, ends, self._indices) for kind in self._kinds]
        if other := self.other:
            kinds.append(
                (_OTHER, AMBER, np.arange(len(other)), _ends(other, column), other.indices)
            )
        series, known = [], 0
        for label, colour, places, own, indices in kinds:
            shown = [thinned(values, places, self.most_marks) for values in own]
            y = np.concatenate([values[chosen] for values, chosen in zip(own, shown, strict=True)])
            series.append(Series("dots", label, colour, indices[np.concatenate(shown)], y))
            known += int(np.isfinite(own[:, places]).sum())
        caption = "Each sample has a dot at its minimum and one at its maximum."
        caption += thinning_note(sum(len(each.y) for each in series), known)
        return Chart(
            self._title("Extremes of", column), caption, self._sample_axis, Axis("Value"), series
        )

    def histogram(self, column: int) -> Chart:
        """Of all values if they were counted, or else of each run's extremes."""
        counted, bars = self.runs.histograms, min(_MOST_BARS, self.most_marks)
        series = _areas(
            "Values" if counted else "Extremes", GREY, self.runs, column, bars, bool(counted)
        )
        if self.other and (self.other.histograms or not counted):
            series += _areas(_OTHER, AMBER, self.other, column, bars, bool(counted))
        for i, (method, ranges) in enumerate(self._ranges.items()):
            if self._usable[method][column]:
                # Each method has its own height, since their ends often coincide.
                x, top = (
                    np.repeat([ranges.minima[column], ranges.maxima[column]], 2),
                    0.97 - 0.06 * i,
                )
                series.append(
                    Series("bracket", method, _METHOD_COLOURS[i], x, np.array([0, top, top, 0]))
                )
        caption = "Each bracket is the range that one method would choose."
        if not counted:
            caption += (
                " Only extremes were recorded. --histograms adds all values, and three methods."
            )
        return Chart(
            self._title("Histogram of", column),
            caption,
            Axis("Value"),
            Axis("Count", "log"),
            series,
        )

    def _title(self, words: str, column: int) -> str:
        return f"{words} {shortened(printable(self.runs.tensors[column].label), _LONGEST_TITLE)}"

    @cached_property
    def _ranges(self) -> Mapping[str, Ranges]:
        names = [x for x in METHODS if self.runs.histograms or x not in HISTOGRAM_METHODS]
        return {name: estimate(self.runs, METHODS[name]()) for name in names}

    @cached_property
    def _usable(self) -> Mapping[str, NDArray[np.bool_]]:
        return {name: ranges.usable for name, ranges in self._ranges.items()}

    @cached_property
    def _kinds(self) -> list[tuple[str, str, NDArray[np.intp]]]:
        usual, odd = np.flatnonzero(~self.outliers), np.flatnonzero(self.outliers)
        return [("Usual samples", GREY, usual), ("Outliers", RED, odd)]

    @cached_property
    def _indices(self) -> NDArray[np.int64]:
        return self.runs.indices

    @cached_property
    def _sample_axis(self) -> Axis:
        return sample_axis(self.runs)


def _ends(runs: Runs, column: int) -> NDArray[Any]:
    return np.array([runs.minima[:, column], runs.maxima[:, column]])


def _areas(
    label: str, colour: str, runs: Runs, column: int, bars: int, counted: bool
) -> list[Series]:
    """Empty if the tensor has no finite value."""
    ends = _ends(runs, column)
    if not len(known := ends[np.isfinite(ends)].astype(float)):
        return []
    margin = np.ptp(known) * 1e-6 or max(1, abs(known[0]))
    edges = np.linspace(known.min() - margin, known.max() + margin, bars + 1)
    if counted and runs.histograms:
        counts = _spread(runs.histograms.distribution(column, known.min(), known.max()), edges)
    else:
        counts = np.histogram(known, bars, (edges[0], edges[-1]))[0]
    return [Series("area", label, colour, (edges[1:] + edges[:-1]) / 2, counts)]


def _spread(values: Distribution, edges: Any) -> NDArray[Any]:
    """Spread each bin over the bars that it covers, or wide bins would look like a comb."""
    lower, upper, counts = values
    if not len(counts):
        return np.zeros(len(edges) - 1)
    totals = np.cumsum(counts)
    steps = np.column_stack([totals - counts, totals]).ravel()
    below: NDArray[Any] = np.interp(edges, np.column_stack([lower, upper]).ravel(), steps)
    return np.diff(below.round())
