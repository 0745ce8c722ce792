"""Groups of samples that were prepared unlike the others: too large, too small or offset."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.minority import standing_apart
from calispan.tasks.diagnostics.spans import Floats, Spans, medians, spans_of

_MOST_INPUTS, _TENSORS_TO_POLL, _SHARE_AGREEING = 16, 64, 0.25
# Widths that differ by less are taken as the same, so that what differs is their place.
_SAME_WIDTH, _MARGIN = 1.5, 0.1
_MOST_ROUNDS, _LEAST_SHARE_WITHIN = 16, 0.02


class Group(NamedTuple):
    places: NDArray[np.intp]
    """Its rows in the runs, in rising order."""
    column: int
    """The tensor that shows it best."""
    kind: str
    """"too large", "too small" or "offset"."""
    ends: tuple[float, float]
    """That tensor's median minimum and maximum in the group."""
    usual_ends: tuple[float, float]
    """The same in the runs of no group."""

    @property
    def factor(self) -> float:
        own, usual = (max(high, 0) - min(low, 0) for low, high in (self.ends, self.usual_ends))
        return own / usual if usual else np.inf

    @property
    def offset(self) -> float:
        return (sum(self.ends) - sum(self.usual_ends)) / 2


def find_groups(runs: Runs, signals: NDArray[np.bool_]) -> list[Group]:
    """Largest first. `signals` marks the tensors that depend on the sample."""
    inputs = [
        c for c, tensor in enumerate(runs.tensors) if tensor.key.kind == "input" and signals[c]
    ]
    entries = (inputs or np.flatnonzero(signals)[:1].tolist())[:_MOST_INPUTS]
    measures = [x for column in entries for x in _of_one_tensor(runs, column)]
    found = _peeled([*measures, *_of_the_network(runs, signals)], len(runs))
    usual = np.ones(len(runs), bool)
    for _, places in found:
        usual[places] = False
    alike: dict[tuple[int, str, bool], list[NDArray[np.intp]]] = {}
    for column, places in found:
        shown = _most_changed(runs, signals, places, usual) if column is None else column
        group = _described(runs, places, shown, usual)
        alike.setdefault(
            (shown, group.kind, group.kind == "offset" and group.offset > 0), []
        ).append(places)
    groups = (_described(runs, np.concatenate(x), key[0], usual) for key, x in alike.items())
    groups = (group for group in groups if not _fits_in(group, runs, usual))
    return sorted(groups, key=lambda group: -len(group.places))


_Measure = tuple[int | None, Floats]
"""A tensor's column, or None for the whole network; and a value for each run, in bits."""


def _peeled(measures: Sequence[_Measure], runs: int) -> list[tuple[int | None, NDArray[np.intp]]]:
    """One group can hide another, so after each the search starts again without it."""
    usual, suspected = np.ones(runs, bool), set[int]()
    found: list[tuple[int | None, NDArray[np.intp]]] = []
    while len(found) < _MOST_ROUNDS:
        for number, (column, values) in enumerate(measures):
            places = standing_apart(np.where(usual, values, np.nan), number in suspected)
            # Deep in a network, a few natural samples can stand out too.
            fewest = 1 if column is not None else max(2, _LEAST_SHARE_WITHIN * runs)
            if fewest <= len(places) <= usual.sum() - runs / 2:
                break
        else:
            break
        usual[places] = False
        found.append((column, places))
        suspected.add(number)
    return found


def _of_one_tensor(runs: Runs, column: int) -> Iterator[_Measure]:
    low, high = (table[:, column].astype(float) for table in (runs.minima, runs.maxima))
    with np.errstate(all="ignore"):
        reach = np.log2(np.maximum(high, 0) - np.minimum(low, 0))
        # An offset by the usual width counts as much as a factor of four.
        place = (low + high) / medians((high - low)[None])
    yield from ((column, values) for values in (reach, place, -place, -reach))


def _of_the_network(runs: Runs, signals: NDArray[np.bool_]) -> Iterator[_Measure]:
    """How much wider than usual a run is in a good share of all tensors."""
    if len(polled := _polled(signals)) < 2 / _SHARE_AGREEING:
        return
    widths = spans_of(runs, polled).finite().active().width
    wider = np.nan_to_num(np.log2(widths / medians(widths)[:, None]))
    yield None, np.quantile(wider, 1 - _SHARE_AGREEING, axis=0)


def _polled(signals: NDArray[np.bool_]) -> NDArray[np.intp]:
    columns = np.flatnonzero(signals)
    return columns[:: max(1, -(-len(columns) // _TENSORS_TO_POLL))]


def _most_changed(
    runs: Runs, signals: NDArray[np.bool_], places: NDArray[np.intp], usual: NDArray[np.bool_]
) -> int:
    polled = _polled(signals)
    widths = spans_of(runs, polled).finite().active().width
    return int(
        polled[np.nan_to_num(medians(widths[:, places]) / medians(widths[:, usual])).argmax()]
    )


def _described(
    runs: Runs, places: NDArray[np.intp], column: int, usual: NDArray[np.bool_]
) -> Group:
    table = np.array(Spans(runs.minima[:, column], runs.maxima[:, column]).finite())
    own, others = medians(table[:, places]), medians(table[:, usual])
    width, usual_width = np.ptp(own), np.ptp(others)
    group = Group(np.sort(places), column, "offset", tuple(own.tolist()), tuple(others.tolist()))
    if usual_width / _SAME_WIDTH < width < usual_width * _SAME_WIDTH:
        return group
    return group._replace(kind="too large" if group.factor > 1 else "too small")


def _fits_in(group: Group, runs: Runs, usual: NDArray[np.bool_]) -> bool:
    """A bright picture has an odd centre, but needs the usual range, and stays within it."""
    lows, highs = Spans(runs.minima[usual, group.column], runs.maxima[usual, group.column]).finite()
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    margin = _MARGIN * (high - low)
    inside = low - margin <= group.ends[0] and group.ends[1] <= high + margin
    return bool(inside and 1 / _SAME_WIDTH < group.factor < _SAME_WIDTH)
