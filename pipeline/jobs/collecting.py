"""Collect a job's chunks, saved or new, into its whole result, each row exactly once."""

from dataclasses import replace

import numpy as np

from calispan.pipeline.execution.chunks import split
from calispan.pipeline.jobs.plan import Plan
from calispan.tasks.chunk.record import unrecorded
from calispan.tasks.core.runs import Runs, put_rows
from calispan.tasks.formats.saved_chunks import SavedChunks
from calispan.tasks.statistics.histograms import Histograms

# How many chunks' histograms may wait on the disk before they are replaced by their sum.
_CHUNKS_PER_SUM = 16


class Collector:
    def __init__(self, job: Plan, saved: SavedChunks | None) -> None:
        self._job, self._saved = job, saved
        self._runs = unrecorded(job.dataset, job.model)
        self._done = np.zeros(len(self._runs), bool)
        self._total = Histograms.empty()
        self._counted: list[range] = []
        if saved:
            self._restore(saved)

    @property
    def done(self) -> int:
        return int(self._done.sum())

    def missing(self) -> list[range]:
        gaps = np.flatnonzero(np.diff(self._done, prepend=True, append=True)).reshape(-1, 2)
        return [rows for gap in gaps.tolist() for rows in split(range(*gap), self._job.chunk_size)]

    def add(self, rows: range, part: Runs) -> None:
        put_rows(self._runs, rows.start, part)
        self._done[rows.start : rows.stop] = True
        if part.histograms:
            self._total += part.histograms
            self._counted.append(rows)
            if self._saved and len(self._counted) % _CHUNKS_PER_SUM == 0:
                self._saved.save_sum(self._total, self._counted)

    def result(self) -> Runs:
        return replace(self._runs, histograms=self._total if self._job.histograms else None)

    def _restore(self, saved: SavedChunks) -> None:
        total, summed = saved.load_sum()
        # A chunk cannot be taken out of the sum, so if one must be redone, the sum is of no use.
        if all(saved.load(rows, self._runs) for rows in summed):
            self._total, self._counted = total, list(summed)
        else:
            summed = []
        for position, rows in enumerate([*summed, *saved.chunks()]):
            part = not self._done[rows.start : rows.stop].any() and saved.load(rows, self._runs)
            if part and position < len(summed):
                self.add(rows, replace(part, histograms=None))
            elif part and bool(part.histograms) == self._job.histograms:
                self.add(rows, part)
