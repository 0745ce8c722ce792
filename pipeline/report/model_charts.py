"""The charts of a quantized model, for its report and for a notebook."""

from collections.abc import Iterable
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from calispan.pipeline.report.account import EXACT_DB, Account
from calispan.pipeline.report.chart import (
    AMBER,
    BLUE,
    GREEN,
    GREY,
    RED,
    Axis,
    Chart,
    Series,
    bar_chart,
    depth_axis,
    tensor_note,
)
from calispan.pipeline.report.notebook import figure
from calispan.pipeline.report.thinning import thinned, thinning_note
from calispan.tasks.graph.tensors import TensorKey
from calispan.tasks.steps import bias
from calispan.tasks.support.errors import CalispanError, plural
from calispan.tasks.support.text_table import Row
from calispan.tasks.targets.recipe import SELECTION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DOTS = 1500
_SQNR = "SQNR in dB"


class ModelPlots:
    """The plots that Quantization and Comparison share."""

    _account: Account

    def plot_depth(self) -> "Figure":
        """Where the error arises along the model."""
        return figure(depth(self._account))

    def plot_samples(self) -> "Figure":
        """Each scored sample's error."""
        return figure(samples(self._account))

    def plot_cost(self) -> "Figure":
        """Size and speed beside the float model."""
        return figure(cost(self._account))

    def plot_steps(self) -> "Figure":
        """What each tuning step gained."""
        if self._account.steps is None:
            raise CalispanError(
                "The steps are in the model's recipe. Give it to compare as recipe=."
            )
        return figure(steps(self._account))


def depth(account: Account) -> Chart:
    noisy = (row for row in account.tensors if row["sqnr_db"] < EXACT_DB)
    rows = sorted(noisy, key=lambda row: TensorKey.parse(row["key"]))
    decibels = np.array([row["sqnr_db"] for row in rows], float).clip(-EXACT_DB)
    blamed = account.culprits

    def series(kind: Any, label: str, colour: str, chosen: Iterable[bool]) -> Series:
        places = np.flatnonzero(list(chosen))
        names = [tensor_note(rows[place]) for place in places]
        return Series(kind, label, colour, places, decibels[places], names)

    drawn = [
        series("dots", "Between the layers", GREY, (not row["can_round"] for row in rows)),
        series("line", "After each layer", BLUE, (row["can_round"] for row in rows)),
        series("dots", "Adds most noise", RED, (row in blamed for row in rows)),
    ]
    caption = "Error arises where the line falls, and is carried on from there."
    if exact := len(account.tensors) - len(rows):
        caption += f" Not drawn: {plural(exact, 'tensor')} with next to no error."
    x = depth_axis(row["key"] for row in rows)
    return Chart("Error along the model", caption, x, Axis(_SQNR), drawn, 340)


def samples(account: Account) -> Chart:
    decibels, agreement = account.scores.by_sample.T
    y = Axis(_SQNR)
    values = decibels.clip(-EXACT_DB, EXACT_DB)
    if np.isnan(decibels).all():
        values, y = agreement, Axis("Outputs that agree", "percent", least_end=1)
    indices, series = np.asarray(account.dataset.samples), []
    kinds = ("Samples", GREY, ~(agreement < 1)), ("Top-1 answer changed", RED, agreement < 1)
    for label, colour, chosen in kinds:
        shown = thinned(values, np.flatnonzero(chosen), _MOST_DOTS)
        series.append(Series("dots", label, colour, indices[shown], values[shown]))
    caption = f"The outputs' error in each of {plural(len(values), account.kind_of_sample)}."
    caption += thinning_note(sum(len(x.x) for x in series), int(np.isfinite(values).sum()))
    return Chart("Error by sample", caption, Axis("Sample", "count"), y, series)


def cost(account: Account) -> Chart:
    shares = [account.size / account.float_size, 1 / account.speed]
    return bar_chart(
        "Size and time beside the float model",
        "Shorter is better. Time is for one sample, on one thread of the machine that made this.",
        Axis("Share of the float model's", "percent", least_end=1),
        ["File size", "Time"],
        {"Float": (GREY, [1, 1]), "Quantized": (BLUE, shares)},
    )


def steps(account: Account) -> Chart:
    rows = account.steps or ()
    gains = np.array([row["gain_db"] for row in rows], float)
    kept = np.array([row["kept"] for row in rows], bool)
    lost = kept & (gains < 0)
    kinds = (
        ("Kept", GREEN, kept & ~lost),
        ("Kept at a loss", AMBER, lost),
        ("Left out", GREY, ~kept),
    )
    reasons = (
        f" {row['step'].capitalize()} was kept since {_why_kept(row)}."
        for row in compress(rows, lost)
    )
    return bar_chart(
        "What each step gained",
        "Each was measured on held-out samples, on top of the steps that were kept before it."
        + "".join(reasons),
        Axis("Gain in dB", least_end=1),
        [row["step"] for row in rows],
        {
            label: (colour, np.where(own, gains, np.nan))
            for label, colour, own in kinds
            if own.any()
        },
    )


def _why_kept(row: Row) -> str:
    if row["step"] in (SELECTION, bias.NAME):
        return "later steps need it, and together they gain more"
    return "it mended an output that was poor, or that missed its bar"
