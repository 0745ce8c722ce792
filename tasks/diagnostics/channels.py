"""Tensors in which a few channels are far wider than the rest, and so set the scale for all."""

import numpy as np

from calispan.tasks.core.runs import Channels, Runs
from calispan.tasks.diagnostics.risk import Risk
from calispan.tasks.diagnostics.spans import Floats
from calispan.tasks.support.text_table import Row

_FEWEST_CHANNELS, _TIMES_THE_MEDIAN, _TIMES_THE_QUARTILE = 4, 8, 4


def find_wide_channels(runs: Runs, risk: Risk) -> list[Row]:
    """Worst first. It is empty if channels were not recorded."""
    rows = []
    for column, tensor in enumerate(runs.tensors if "per_channel" in runs.statistics else ()):
        widths = channel_widths(runs.channels_at(column))
        live = widths[widths > 0]
        if len(live) < _FEWEST_CHANNELS or risk.flags[column]:
            continue
        median, quartile = np.quantile(live, [0.5, 0.75], method="lower")
        wide = np.flatnonzero(
            widths >= max(_TIMES_THE_MEDIAN * median, _TIMES_THE_QUARTILE * quartile)
        )
        if len(wide):
            found = {"wide_channels": wide.tolist(), "times_wider": float(live.max() / median)}
            rows.append({**tensor.row(), "channels": len(widths), **found})
    return sorted(rows, key=lambda row: -row["times_wider"])


def channel_widths(channels: Channels) -> Floats:
    return np.subtract(np.fmax(channels.maxima, 0), np.fmin(channels.minima, 0), dtype=float)
