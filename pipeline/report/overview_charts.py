"""The charts of a whole diagnosis."""

from collections.abc import Collection, Sequence

import numpy as np

from calispan.pipeline.report.chart import (
    AMBER,
    BLUE,
    GREY,
    RED,
    SKY,
    Axis,
    Chart,
    Series,
    bar_chart,
    depth_axis,
    rule,
    tensor_label,
    tensor_note,
)
from calispan.pipeline.report.thinning import thinned, thinning_note
from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.convergence import MARGIN, MOST_CLIPPED, Convergence
from calispan.tasks.diagnostics.drift import most_clipped
from calispan.tasks.diagnostics.outliers import FAINT, Outliers
from calispan.tasks.diagnostics.risk import WEIGHTS, Risk
from calispan.tasks.support.text_table import Row

_MOST_BARS, _MOST_DOTS = 15, 1500


def sample_axis(runs: Runs) -> Axis:
    merged = not np.array_equal(runs.indices, runs.samples)
    return Axis("Run, in the merged recording" if merged else "Sample", "count")


def outliers(found: Outliers, runs: Runs) -> Chart:
    finite = np.isfinite(found.stretch)
    stretch = np.where(finite, found.stretch, max(3, 2 * found.stretch[finite].max(initial=1)))
    faint = np.zeros(len(runs), bool)
    faint[found.places] = [row["problem"] == FAINT for row in found.rows]
    kinds = {
        "Usual samples": (GREY, ~found.mask),
        "Outliers": (RED, found.mask & finite & ~faint),
        "Faint outliers": (BLUE, faint),
        "Infinite, drawn at the top": (AMBER, found.mask & ~finite),
    }
    series, indices = [], runs.indices
    for label, (colour, chosen) in kinds.items():
        shown = thinned(stretch, np.flatnonzero(chosen), _MOST_DOTS)
        series.append(Series("dots", label, colour, indices[shown], stretch[shown]))
    caption = (
        "Each dot is a sample, at the tensor where it goes farthest past the range of 90% of the "
        "usual samples. At 1, it fits within all of them."
    )
    caption += thinning_note(sum(len(each.x) for each in series), len(runs))
    y = Axis("Times the usual range", "log")
    return Chart("How far each sample stretches a range", caption, sample_axis(runs), y, series)


def tensors(risk: Risk) -> Chart:
    judged = [column for column in risk.ranking if risk.flags[column] != WEIGHTS]
    columns = judged[:_MOST_BARS]
    bars = {"To outliers and the widest 1% of samples": (RED, risk.sample_bits[columns])}
    if not np.isnan(risk.value_bits).all():
        bars["To the rarest 0.01% of values"] = BLUE, risk.value_bits[columns]
    caption = "A range twice as wide as the usual samples need costs one bit."
    if judged[_MOST_BARS:]:
        caption += f" These are the worst {_MOST_BARS} of {len(judged):,} tensors."
    names = [tensor_label(risk.whole.tensors[column].row()) for column in columns]
    x = Axis("Bits lost, of 8", least_end=2)
    return bar_chart("The tensors that lose most bits", caption, x, names, bars)


def depth(risk: Risk, hidden: Collection[int] = ()) -> Chart:
    columns = np.setdiff1d(np.flatnonzero(np.array(risk.flags) != WEIGHTS), list(hidden))
    names = [tensor_note(risk.whole.tensors[column].row()) for column in columns]
    median, common, whole = np.where(risk.widths.width > 0, risk.widths.width, np.nan)[:, columns]
    series = [
        Series("line", "All samples", RED, columns, whole, names),
        Series("line", "99% of usual samples", SKY, columns, common, names),
        Series("line", "Median sample", BLUE, columns, median, names),
    ]
    caption = (
        "Where the line of all samples lies above that of the usual ones, a few set the range."
    )
    y = Axis("Width of the range", "log")
    x = depth_axis(tensor.key for tensor in risk.whole.tensors)
    return Chart("Ranges along the network", caption, x, y, series)


def convergence(found: Convergence) -> tuple[Chart, Chart]:
    def line(key: str, label: str, colour: str) -> Series:
        x, y = (np.array([point[name] for point in found.curve]) for name in ("runs", key))
        return Series("line", label, colour, x, y)

    x = Axis("Samples used", "log")
    return Chart(
        "Ranges as samples are added",
        "With enough samples, these lines level off.",
        x,
        Axis("Share of the final range", "percent", least_end=1),
        [line("median_width", "Median tensor", BLUE), line("slowest_width", "Slowest tenth", SKY)],
    ), Chart(
        "Held-out samples that would clip",
        f"With enough samples, the share that clips by over {MARGIN:.0%} ends under the bar.",
        x,
        Axis("Share of held-out samples", "percent", least_end=1),
        [
            line("clipped", "At all", AMBER),
            line("clipped_badly", f"By over {MARGIN:.0%}", RED),
            rule(f"The bar, {MOST_CLIPPED:.0%}", MOST_CLIPPED, [x["runs"] for x in found.curve]),
        ],
    )


def drift(rows: Sequence[Row], runs: Runs, other: Runs) -> tuple[Chart, Chart]:
    position = {str(tensor.key): i for i, tensor in enumerate(runs.tensors)}

    def dots(key: str) -> list[Series]:
        series = []
        for drifted, label, colour in ((False, "Steady", GREY), (True, "Drifted", RED)):
            part = [row for row in rows if row["drifted"] == drifted]
            x = np.array([position[row["key"]] for row in part], int)
            y = np.array(
                [row[key] or np.nan if key == "factor" else row[key] for row in part], float
            )
            series.append(Series("dots", label, colour, x, y, list(map(tensor_note, part))))
        return series

    x, bar = depth_axis(position), most_clipped(runs, other)
    return Chart(
        "How wide the other recording is",
        "Each dot compares a tensor's median widths. Above 1, the other recording is wider.",
        x,
        Axis("Times as wide", "log"),
        dots("factor"),
    ), Chart(
        "Its samples that would clip badly",
        f"Those that pass this recording's range by over {MARGIN:.0%}. Above the bar is drift.",
        x,
        Axis("Share of the other samples", "percent", least_end=0.1),
        [*dots("clipped"), *[rule(f"The bar, {bar:.0%}", bar, range(len(position)))] * (bar <= 1)],
    )
