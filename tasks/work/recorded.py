"""The parts that a recording gives: merged with each other, and read as runs.

A part is flat arrays: "files", and "<statistic>/<name>" for each statistic's state.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from calispan.tasks.core.recordings import Recording
from calispan.tasks.core.runs import Runs, concatenate, origins_of
from calispan.tasks.core.statistic import Arrays, Statistic
from calispan.tasks.core.stream import HEAD_ROWS, Stream, rows_of
from calispan.tasks.formats.saved_parts import SavedParts
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.statistics import ALWAYS, statistic_named


def merge_recorded(statistics: Sequence[str], parts: Iterable[Arrays]) -> Arrays:
    parts = list(parts)
    files = np.concatenate([part["files"] for part in parts])
    return {"files": files, **flattened({name: _merged(name, parts) for name in statistics})}


class Subject(NamedTuple):
    """What a job's parts are runs of."""

    tensors: tuple[Tensor, ...]
    statistics: Sequence[str]
    samples: Sequence[int]
    dataset: str
    model_digest: str
    recording: Recording


def recorded_runs(subject: Subject, parts: Iterable[Arrays]) -> Runs:
    parts = list(parts)
    origins = origins_of(subject.samples, subject.dataset, subject.model_digest)
    origins["file"][:] = np.concatenate([part["files"] for part in parts])
    statistics = {name: _merged(name, parts) for name in subject.statistics}
    return Runs(subject.tensors, origins, statistics, recordings=(subject.recording,))


def saved_runs(subject: Subject, saved: SavedParts, parts: Sequence[range]) -> Stream:
    """The same, while the parts stay in their files."""
    read, totals = (
        _SavedRows(subject._replace(statistics=ALWAYS), saved, parts),
        dict[str, Statistic](),
    )
    names = [name for name in subject.statistics if name not in ALWAYS]
    for part in map(saved.load, parts if names else ()):
        for name in names:
            own = _merged(name, [part])
            totals[name] = own.merged([totals[name], own]) if name in totals else own
    first = read(range(min(HEAD_ROWS, len(subject.samples))))
    head = replace(
        first, statistics={**first.statistics, **totals}, recordings=(subject.recording,)
    )
    return Stream(head, len(subject.samples), read)


class _SavedRows:
    def __init__(self, subject: Subject, saved: SavedParts, parts: Sequence[range]) -> None:
        self._subject, self._saved, self._parts = subject, saved, parts
        self._last: tuple[range, Runs] | None = None

    def __call__(self, rows: range) -> Runs:
        first = bisect_right(self._parts, rows.start, key=lambda part: part.stop)
        pieces = []
        for part in takewhile(lambda part: part.start < rows.stop, self._parts[first:]):
            last = self._last  # Blocks are mostly read in order.
            if not last or last[0] != part:
                self._last = None
                own = self._subject._replace(samples=self._subject.samples[part.start : part.stop])
                self._last = last = part, recorded_runs(own, [self._saved.load(part)])
            start = max(rows.start - part.start, 0)
            pieces.append(rows_of(last[1], range(start, rows.stop - part.start)))
        return concatenate(pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavedRows, (self._subject, self._saved, self._parts)


def flattened(statistics: Mapping[str, Statistic]) -> Arrays:
    return {
        f"{name}/{key}": values
        for name, statistic in statistics.items()
        for key, values in statistic.state().items()
    }


def _merged(name: str, parts: Sequence[Arrays]) -> Statistic:
    kind, prefix = statistic_named(name), f"{name}/"
    states = (
        {key.removeprefix(prefix): part[key] for key in part if key.startswith(prefix)}
        for part in parts
    )
    return kind.merged(list(map(kind.from_state, states)))
