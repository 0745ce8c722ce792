"""Observe one sample in a model, as cheaply as that sample allows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes, Session
from calispan.tasks.core.minmax import untrusted
from calispan.tasks.core.statistic import Observation
from calispan.tasks.models.files import ModelFiles

# After this many rebuilds, the exact session suspects every tensor and is never built again.
_MAX_REBUILDS = 3
_CLEAN_TO_GO_BACK = 16

Sink = Callable[[Observation], None]


class Probe:
    """Gives an observation for the entry point, and one for each run of a subgraph."""

    def __init__(self, loaded: ModelFiles, reads: frozenset[int], derived: bool) -> None:
        self._open = partial(_SubgraphProbe, loaded, reads, derived)
        self._entry, self._is_flat = loaded.model.entry, not loaded.model.subgraphs
        self._probes = {self._entry: self._open(self._entry)}

    def restart(self) -> None:
        self._probes = {self._entry: self._open(self._entry)}

    def outputs(self) -> list[Any]:
        return self._probes[self._entry].last.outputs()

    def observe(self, inputs: Sequence[NDArray[Any]], sink: Sink) -> None:
        if self._is_flat:
            sink(self._probes[self._entry].observe(inputs))
        else:
            self._enter(sink, self._entry, inputs)

    def _enter(self, sink: Sink, subgraph: int, inputs: Sequence[Any]) -> list[Any]:
        if subgraph not in self._probes:
            self._probes[subgraph] = self._open(subgraph)
        probe = self._probes[subgraph]
        observation = probe.observe(inputs)
        sink(observation._replace(columns=probe.places, continues=subgraph != self._entry))
        probe.last.replay(partial(self._enter, sink))
        return probe.last.outputs()


class _SubgraphProbe:
    """Runs a fast session, and an exact one for the samples that trip the guard.

    Both reduce in the graph, so a clean sample's result is the same from either. The exact one
    has the tensors that tripped so far as suspects, and lets NumPy read them. It stays in use until
    many samples in a row are clean, so a model whose mask trips often is seldom run twice.
    """

    def __init__(
        self, loaded: ModelFiles, reads: frozenset[int], derived: bool, subgraph: int
    ) -> None:
        self._loaded, self._columns = loaded, loaded.model.columns_of(subgraph)
        self.places = {column: place for place, column in enumerate(self._columns)}
        exposed = reads.intersection(self._columns)
        self._probes = Probes(
            exposed, bool(self._columns), derived=derived, subgraph=subgraph, calls=True
        )
        if loaded.model.streams_inside:  # A second run of a sample would move the state on twice.
            every = frozenset(self._columns)
            self._probes = self._probes._replace(exposed=every, suspects=every)
        self._fast = self._exact = self._current = self.last = open_session(loaded, self._probes)
        self._rebuilds = self._clean_in_a_row = 0

    def observe(self, inputs: Sequence[NDArray[Any]]) -> Observation:
        while True:
            self.last = session = self._current
            session.run(inputs)
            reductions = session.reductions() if self._columns else np.zeros((3, 0), np.float32)
            tripped = [self._columns[place] for place in untrusted(reductions)]
            # What reads wild weights has its guard from the start.
            wild = [column for column in tripped if column not in session.repeats.steady]
            self._clean_in_a_row = 0 if wild else self._clean_in_a_row + 1
            if wild:
                self._current = self._exposing(wild)
            elif self._clean_in_a_row >= _CLEAN_TO_GO_BACK:
                self._current = self._fast
            if not wild or self._current is session:
                doubtful = [(0, column) for column in tripped]
                return Observation(
                    1,
                    reductions[:1],
                    reductions[1:2],
                    doubtful,
                    self._values,
                    repeats=session.repeats,
                )

    def _values(self, sample: int, column: int) -> NDArray[Any]:
        return self.last.tensor(column)

    def _exposing(self, columns: list[int]) -> Session:
        if not self._probes.suspects.issuperset(columns):
            self._rebuilds += 1
            suspects = self._probes.suspects.union(
                self._columns if self._rebuilds > _MAX_REBUILDS else columns
            )
            probes = self._probes._replace(suspects=suspects)
            self._exact, self._probes = open_session(self._loaded, probes), probes
        return self._exact
