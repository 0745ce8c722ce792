"""Which samples were prepared unlike the rest or stretch the ranges, and what that costs.

Groups are found first. Among the other runs, a sample stretches a tensor if adding it to the usual
range, that of 90% of them, would at least double that range. Where runs differ much among
themselves, the bar is raised to match, so that a long natural tail raises no alarm.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.groups import Group, find_groups
from calispan.tasks.diagnostics.minority import FEWEST_RUNS
from calispan.tasks.diagnostics.sample_names import origin
from calispan.tasks.diagnostics.spans import Floats, Spans, bits, column_blocks, spans_of
from calispan.tasks.support.text_table import Row, number

_USUAL_SHARE, _LEAST_STRETCH, _SPREADS = 0.9, 2, 3
# One stray tensor in a large model is chance, unless it is an input or far past the bar.
_SHARE_OF_TENSORS, _FAR_PAST = 0.1, 4
# A sample scaled down stretches nothing, but it is just as wrong.
_FAINT = 1 / 20
_USUAL_INPUT, _MOST_NATURAL, _RARE = 1.25, 100, 0.01
_PROBLEMS = {"too large": "stretches ranges", "too small": "faint input", "offset": "offset input"}
FAINT = _PROBLEMS["too small"]


@dataclass(frozen=True, eq=False)
class Outliers:
    places: NDArray[np.intp]
    """Their rows in the runs, worst first."""
    rows: list[Row]
    groups: list[Group]
    stretch: Floats
    """For every run, how many times over it widens the usual range of its worst tensor."""
    gains: Floats
    """For every tensor, the bits won by leaving them all out."""
    natural: bool
    """Whether they are few and have usual inputs, so that it is the model that reacts to them."""

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.stretch)), self.places)


def find_outliers(runs: Runs, signals: NDArray[np.bool_]) -> Outliers:
    """`signals` marks the tensors that depend on the sample."""
    groups, problems = find_groups(runs, signals), np.full(len(runs), "", object)
    for group in groups:
        problems[group.places] = _PROBLEMS[group.kind]
    usual = problems == ""
    stretched, worst = np.zeros(len(runs), int), np.zeros(len(runs), int)
    stretch, at_inputs = np.ones(len(runs)), np.ones(len(runs))
    glaring, faint = np.zeros(len(runs), bool), np.zeros(len(runs), bool)
    is_input = np.array([tensor.key.kind == "input" for tensor in runs.tensors])
    for columns in column_blocks(runs):
        spans = spans_of(runs, columns)
        times, bar = _measure(spans, usual)
        inputs = is_input[columns]
        stretched += np.count_nonzero(times >= bar, axis=0)
        glaring |= (times >= bar * np.where(inputs, 1, _FAR_PAST)[:, None]).any(axis=0)
        faint |= _faint(Spans(spans.below[inputs], spans.above[inputs]))
        at_inputs = np.maximum(at_inputs, times[inputs].max(axis=0, initial=1))
        largest = times.max(axis=0)
        worst = np.where(largest > stretch, columns.start + times.argmax(axis=0), worst)
        stretch = np.maximum(stretch, largest)

    glaring |= stretched >= max(2, _SHARE_OF_TENSORS * signals.sum())
    if len(runs) >= FEWEST_RUNS:
        problems[usual & faint] = FAINT
        problems[usual & glaring] = _PROBLEMS["too large"]
    places, wide = np.flatnonzero(problems != ""), problems != FAINT
    places = places[np.lexsort((-stretch[places], -stretched[places], ~wide[places]))]
    total_gains, gains = _gains(runs, places)
    indices = runs.indices
    rows = [
        {
            **origin(runs, place),
            "run": int(indices[place]),
            "problem": problems[place],
            "tensors_stretched": int(stretched[place]),
            "worst_tensor": runs.tensors[worst[place]].label if wide[place] else "",
            "times_wider": float(stretch[place]) if wide[place] else None,
            "bits_gained": number(gain / max(1, signals.sum())),
        }
        for place, gain in zip(places, total_gains, strict=True)
    ]
    ordinary = wide[places] & (at_inputs[places] < _USUAL_INPUT) & (stretch[places] < _MOST_NATURAL)
    natural = is_input.any() and not groups and len(places) <= _RARE * len(runs) and ordinary.all()
    return Outliers(places, rows, groups, stretch, gains, bool(natural))


def _measure(spans: Spans, usual_runs: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """Each run's stretch; and, per tensor, the bar for it."""
    reach = spans.of(usual_runs).active().quantiles([0.5, _USUAL_SHARE])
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
    """The total gain without each outlier and those before it; and each tensor's without all.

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
    return total, gains
