"""Which samples stretch the ranges, and what leaving them out would gain.

A sample stretches a tensor if adding it to the usual range, that of 90% of runs, would at least
double that range. Where runs differ much among themselves, the bar is raised to match, so that a
long natural tail raises no alarm.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.core.text_table import Row, number
from calispan.tasks.diagnostics.spans import Floats, Spans, bits, column_blocks, spans_of

FEWEST_RUNS = 8
_USUAL_SHARE, _LEAST_STRETCH, _SPREADS = 0.9, 2, 3
# One stray tensor in a large model is chance, unless it is an input or far past the bar.
_SHARE_OF_TENSORS, _FAR_PAST = 0.1, 4
# A sample scaled down stretches nothing, but it is just as wrong.
_FAINT = 1 / 20


@dataclass(frozen=True, eq=False)
class Outliers:
    places: NDArray[np.intp]
    """Their rows in the runs, worst first."""
    rows: list[Row]
    stretch: Floats
    """For every run, how many times over it widens the usual range of its worst tensor."""
    gains: Floats
    """For every tensor, the bits won by leaving them all out."""


def find_outliers(runs: Runs) -> Outliers:
    stretched, worst = np.zeros(len(runs), int), np.zeros(len(runs), int)
    stretch = np.ones(len(runs))
    glaring, faint = np.zeros(len(runs), bool), np.zeros(len(runs), bool)
    is_input = np.array([tensor.key.kind == "input" for tensor in runs.tensors])
    for columns in column_blocks(runs):
        spans = spans_of(runs, columns)
        times, bar = _measure(spans)
        inputs = is_input[columns]
        stretched += np.count_nonzero(times >= bar, axis=0)
        glaring |= (times >= bar * np.where(inputs, 1, _FAR_PAST)[:, None]).any(axis=0)
        faint |= _faint(Spans(spans.below[inputs], spans.above[inputs]))
        largest = times.max(axis=0)
        worst = np.where(largest > stretch, columns.start + times.argmax(axis=0), worst)
        stretch = np.maximum(stretch, largest)

    glaring |= stretched >= max(2, _SHARE_OF_TENSORS * len(runs.tensors))
    places = np.flatnonzero((glaring | faint) & (len(runs) >= FEWEST_RUNS))
    places = places[np.lexsort((-stretch[places], -stretched[places], ~glaring[places]))]
    mean_gains, gains = _gains(runs, places)
    indices = runs.indices
    rows = [
        {
            "sample": int(indices[place]),
            "file": runs.arrays["file"][place],
            "dataset": runs.arrays["dataset"][place],
            "problem": "stretches ranges" if glaring[place] else "faint input",
            "tensors_stretched": int(stretched[place]),
            "worst_tensor": runs.tensors[worst[place]].label if glaring[place] else "",
            "times_wider": float(stretch[place]) if glaring[place] else None,
            "bits_gained": number(gain),
        }
        for place, gain in zip(places, mean_gains, strict=True)
    ]
    return Outliers(places, rows, stretch, gains)


def _measure(spans: Spans) -> tuple[Floats, Floats]:
    """Each run's stretch; and, per tensor, the bar for it."""
    reach = spans.active().quantiles([0.5, _USUAL_SHARE])
    with np.errstate(all="ignore"):  # A tensor that is usually infinite or empty blames no one.
        median, usual = reach.width[..., None]
        joined = Spans(*(np.maximum(s, r[1, :, None]) for s, r in zip(spans, reach, strict=True)))
        times = np.fmax(joined.width / usual, 1)
        bar = np.maximum((usual / median) ** _SPREADS, _LEAST_STRETCH)
    return times, np.where(np.isfinite(bar), bar, np.nan)


def _faint(inputs: Spans) -> NDArray[np.bool_]:
    """The runs in which some input is far narrower than in nearly all others."""
    low = inputs.finite().quantiles([1 - _USUAL_SHARE]).width
    return np.asarray((inputs.width < _FAINT * low.T).any(axis=0))


def _gains(runs: Runs, places: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """The mean gain without each outlier and those before it; and each tensor's without all.

    The gain is cumulative, since outliers hide each other: dropping one alone may win nothing.
    """
    total, gains = np.zeros(len(places)), np.zeros(len(runs.tensors))
    if not len(places):
        return total, gains
    for columns in column_blocks(runs):
        sides = []
        for side in spans_of(runs, columns).finite():
            listed = side[:, places]
            side[:, places] = np.nan
            reaches = np.column_stack([listed, np.fmax.reduce(side, axis=1)])
            sides.append(np.fmax.accumulate(reaches[:, ::-1], axis=1)[:, ::-1])
        widths = Spans(*sides).width
        won = np.nan_to_num(bits(widths[:, :1], widths[:, 1:]))
        total += won.sum(axis=0)
        gains[columns] = won[:, -1]
    return total / len(runs.tensors), gains
