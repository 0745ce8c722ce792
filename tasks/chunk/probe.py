"""Get one sample's exact extremes from a model, as cheaply as that sample allows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes, Session
from calispan.tasks.core.minmax import Extremes, exact_extremes, untrusted
from calispan.tasks.core.model import Loaded

# After this many rebuilds, the exact session exposes every tensor and is never built again.
_MAX_REBUILDS = 3


class Observer:
    """Runs a fast session, and an exact one for the samples that trip the guard.

    Both reduce in the graph, so a clean sample's result is the same from either. The exact one
    also lets NumPy read the tensors that have tripped so far. It stays in use until a sample is
    clean, so a model whose mask trips on every sample is not run twice.
    """

    def __init__(self, loaded: Loaded, expose_all: bool = False) -> None:
        self.model, self.expose_all, self._loaded = loaded.model, expose_all, loaded
        self._columns = range(len(loaded.model.tensors))
        self._probes = Probes(frozenset(self._columns if expose_all else ()), True, False)
        self._fast = self._exact = self._current = open_session(loaded, self._probes)
        self._rebuilds = 0

    def observe(
        self, inputs: Sequence[NDArray[Any]]
    ) -> tuple[NDArray[np.float32], dict[int, Extremes]]:
        """Every column's plain minimum and maximum, and corrections for those that tripped."""
        while True:
            session = self._current
            session.run(inputs)
            reductions = session.reductions()
            tripped = untrusted(reductions)
            if not tripped:
                self._current = self._fast
                return reductions, {}
            self._current = self._exposing(tripped)
            if self._current is session:
                return reductions, {c: exact_extremes(session.tensor(c)) for c in tripped}

    def tensor(self, column: int) -> NDArray[Any]:
        """With `expose_all`, a tensor of the last sample. Drop it before the next one."""
        return self._exact.tensor(column)

    def _exposing(self, columns: list[int]) -> Session:
        if not self._probes.exposed.issuperset(columns):
            self._rebuilds += 1
            wanted = self._columns if self._rebuilds > _MAX_REBUILDS else columns
            probes = self._probes._replace(exposed=self._probes.exposed.union(wanted))
            self._exact, self._probes = open_session(self._loaded, probes), probes
        return self._exact
