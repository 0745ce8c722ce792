"""Apply a method to more runs than fit in memory, with the very same result."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import Stream, with_totals
from calispan.tasks.methods import Method, MovingAverage, Percentile
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.methods.one_arithmetic import Table
from calispan.tasks.statistics.extremes import Extremes, blank_runs
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import file_errors

_CELLS_AT_ONCE = 2**20


def estimate_streaming(runs: Stream, method: Method, kept: NDArray[np.bool_] | None) -> Ranges:
    """`kept` marks the runs that count."""
    head, count = runs.head, runs.count if kept is None else int(kept.sum())
    if type(method) in (Percentile, MovingAverage):
        found = [estimate(part, method) for part in _by_columns(runs, kept, count)]
        ends = {x: np.concatenate([getattr(r, x) for r in found]) for x in ("minima", "maxima")}
        ranges = replace(
            found[0], tensors=head.tensors, minima=ends["minima"], maxima=ends["maxima"]
        )
    else:  # The others need only the overall extremes.
        overall = blank_runs(head.tensors, [0])
        for lows, highs in _tables(runs, kept):
            np.fmin(overall.minima, np.fmin.reduce(lows, initial=np.nan), out=overall.minima)
            np.fmax(overall.maxima, np.fmax.reduce(highs, initial=np.nan), out=overall.maxima)
        ranges = estimate(with_totals(overall, head), method)
    return replace(ranges, runs=count, model_digest=head.model_digest)


def _tables(runs: Stream, kept: NDArray[np.bool_] | None) -> Iterator[tuple[Table, Table]]:
    start = 0
    for block in runs.blocks():
        rows = slice(None) if kept is None else kept[start : start + len(block.minima)]
        start += len(block.minima)
        yield block.minima[rows], block.maxima[rows]


def _by_columns(runs: Stream, kept: NDArray[np.bool_] | None, count: int) -> Iterator[Runs]:
    """All runs of a few tensors at a time. The table is turned on its side in a temporary file."""
    tensors, step = runs.head.tensors, max(1, _CELLS_AT_ONCE // count)
    groups = [slice(start, start + step) for start in range(0, len(tensors), step)]
    origins = {"sample": np.broadcast_to(0, count), "model_digest": np.zeros(0, object)}
    with Scratch() as scratch, file_errors(scratch.folder, "write"):
        for tables in _tables(runs, kept):
            for number, columns in enumerate(groups):
                with (scratch.folder / str(number)).open("ab") as file:
                    file.write(np.stack([table[:, columns] for table in tables], axis=1).data)
        for number, columns in enumerate(groups):
            both = np.fromfile(scratch.folder / str(number), np.float32).reshape(count, 2, -1)
            ends = Extremes({"min": both[:, 0], "max": both[:, 1]})
            yield Runs(tensors[columns], origins, {"extremes": ends})
