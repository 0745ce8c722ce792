"""Observe one sample in a model, as cheaply as that sample allows."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes, Session
from calispan.tasks.core.minmax import untrusted
from calispan.tasks.core.model import Loaded
from calispan.tasks.core.statistic import Observation

# After this many rebuilds, the exact session exposes every tensor and is never built again.
_MAX_REBUILDS = 3


class Probe:
    """Runs a fast session, and an exact one for the samples that trip the guard.

    Both reduce in the graph, so a clean sample's result is the same from either. The exact one
    also lets NumPy read the tensors that have tripped so far. It stays in use until a sample is
    clean, so a model whose mask trips on every sample is not run twice.
    """

    def __init__(self, loaded: Loaded, expose_all: bool, shaped: bool) -> None:
        self._loaded = loaded
        self._columns = range(len(loaded.model.tensors))
        exposed = frozenset(self._columns if expose_all else ())
        self._probes = Probes(exposed, reduce=True, shaped=shaped)
        self._fast = self._exact = self._current = open_session(loaded, self._probes)
        self._rebuilds = 0

    def observe(self, inputs: Sequence[NDArray[Any]]) -> Observation:
        while True:
            session = self._current
            session.run(inputs)
            reductions = session.reductions()
            tripped = untrusted(reductions)
            self._current = self._exposing(tripped) if tripped else self._fast
            if not tripped or self._current is session:
                doubtful = [(0, column) for column in tripped]
                return Observation(1, reductions[:1], reductions[1:2], doubtful, self._values)

    def _values(self, sample: int, column: int) -> NDArray[Any]:
        return self._exact.tensor(column)

    def _exposing(self, columns: list[int]) -> Session:
        if not self._probes.exposed.issuperset(columns):
            self._rebuilds += 1
            wanted = self._columns if self._rebuilds > _MAX_REBUILDS else columns
            probes = self._probes._replace(exposed=self._probes.exposed.union(wanted))
            self._exact, self._probes = open_session(self._loaded, probes), probes
        return self._exact
