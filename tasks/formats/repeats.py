"""Recognise samples that a result holds already, under any name, by the runs that they gave."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs, concatenate
from calispan.tasks.core.stream import Stream
from calispan.tasks.statistics.extremes import envelope

_FIRST = _SPREAD = 8
# Runs that often equal each other, as the bare extremes of pictures do, identify no sample.
_DISTINCT_SHARE = 0.75


def telltale_rows(count: int) -> list[int]:
    """The first ones, which data that has grown still has, and some from all over."""
    return sorted(
        {*range(min(_FIRST, count)), *np.linspace(0, count - 1, _SPREAD).astype(int).tolist()}
    )


def telltales(runs: Stream) -> list[int]:
    """The signatures of those rows."""
    if not runs.count:
        return []
    rows = [runs.read(range(row, row + 1)) for row in telltale_rows(runs.count)]
    return list(signatures(concatenate(rows)).tolist())


def signatures(runs: Runs) -> NDArray[np.uint64]:
    """A number for each run, which is the same in every format. JSON can hold it exactly."""
    runs = envelope(runs)
    total = np.zeros(len(runs.minima), np.uint64)
    for end, table in enumerate((runs.minima, runs.maxima)):
        factors = np.array(
            [zlib.crc32(f"{t.key}{end}".encode()) | 1 for t in runs.tensors], np.uint64
        )
        bits = np.where(np.isnan(table), np.float32(0), table + np.float32(0)).view(np.uint32)
        total += (bits * factors).sum(axis=1, dtype=np.uint64)
    return total >> np.uint64(11)


def holds_already(earlier: Stream, added: Sequence[int]) -> bool:
    """Whether it has about half of these signatures, or they have half of one of its jobs'."""
    if not added or len(set(added)) < _DISTINCT_SHARE * len(added):
        return False
    noted = [x for x in earlier.head.recordings if "telltales" in x]
    groups: Iterable[tuple[set[int], int]] = [(set(x["telltales"]), x["samples"]) for x in noted]
    if sum(x["samples"] for x in noted) < earlier.count:
        wanted = np.array(added, np.uint64)
        found = (np.intersect1d(signatures(block), wanted).tolist() for block in earlier.blocks())
        groups = [({x for own in found for x in own}, earlier.count)]
    return any(
        2 * len(known.intersection(added)) >= min(len(added), count)
        for known, count in groups
        if count
    )
