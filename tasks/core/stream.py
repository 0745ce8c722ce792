"""Stream: runs that are read a block at a time, so that memory does not grow with their number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from calispan.tasks.core.runs import Runs, concatenate
from calispan.tasks.core.statistic import Statistic

_CELLS_PER_BLOCK, _MOST_ROWS = 2**19, 2**14
HEAD_ROWS = 64


@dataclass(frozen=True)
class Stream:
    head: Runs
    """Some of its runs, or all in order, with the totals and the recordings of the whole."""
    count: int
    read: Callable[[range], Runs]
    """These rows, without totals."""

    @property
    def totals(self) -> dict[str, Statistic]:
        return {name: each for name, each in self.head.statistics.items() if not each.tables}

    def blocks(self) -> Iterator[Runs]:
        step = block_rows(len(self.head.tensors))
        return (self.read(range(x, min(x + step, self.count))) for x in range(0, self.count, step))

    def whole(self) -> Runs:
        if len(self.head) == self.count:
            return self.head
        return with_totals(self.read(range(self.count)), self.head)

    def changed(self, head: Runs, change: Callable[[Runs], Runs]) -> "Stream":
        """`head` has had that change already. It must leave the rows as they are."""
        return Stream(head, self.count, partial(_changed, self.read, change))


def block_rows(tensors: int) -> int:
    """Also the height of a run store's chunks."""
    return max(1, min(_MOST_ROWS, _CELLS_PER_BLOCK // max(1, tensors)))


def stream_of(runs: Runs) -> Stream:
    return Stream(runs, len(runs), partial(rows_of, runs))


def rows_of(runs: Runs, rows: range) -> Runs:
    """As views, and without totals."""
    part = slice(rows.start, rows.stop)
    tables = {name: each.of_runs(part) for name, each in runs.statistics.items() if each.tables}
    origins = {name: values[part] for name, values in runs.origins.items()}
    return Runs(runs.tensors, origins, {name: each for name, each in tables.items() if each})


def with_totals(runs: Runs, source: Runs) -> Runs:
    statistics = {**source.statistics, **runs.statistics}
    return replace(runs, statistics=statistics, recordings=source.recordings)


def chained(streams: Sequence[Stream]) -> Stream:
    """They must have the same tensors. A total is kept only if each has it."""
    if len(streams) == 1:
        return streams[0]
    # Each gives a run to the head, so that it has any digest that they have.
    firsts = (with_totals(rows_of(x.head, range(HEAD_ROWS)), x.head) for x in streams)
    head, count = concatenate(list(firsts)), sum(each.count for each in streams)
    return Stream(head, count, partial(_across, tuple(streams)))


def _changed(read: Callable[[range], Runs], change: Callable[[Runs], Runs], rows: range) -> Runs:
    return change(read(rows))


def _across(streams: Sequence[Stream], rows: range) -> Runs:
    starts = accumulate((each.count for each in streams), initial=0)
    own = (
        (each, range(max(rows.start - start, 0), min(rows.stop - start, each.count)))
        for each, start in zip(streams, starts, strict=False)
    )
    return concatenate([each.read(part) for each, part in own if part] or [streams[0].read(rows)])
