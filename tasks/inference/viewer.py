"""Viewer: run a model, and read some of its tensors, in whichever subgraph they are."""

from collections.abc import Collection, Sequence
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import PLAINLY, Probes, Session
from calispan.tasks.models.files import ModelFiles


class Viewer:
    """A tensor in a loop is shown as it was in the first turn."""

    def __init__(self, loaded: ModelFiles, columns: Collection[int], how: Probes = PLAINLY) -> None:
        self._loaded, entry = loaded, loaded.model.entry
        self._columns = frozenset(columns)
        self._own = self._columns.intersection(loaded.model.columns_of(entry))
        self._probes = how._replace(exposed=self._own, calls=self._own != self._columns)
        self._session = open_session(loaded, self._probes)
        self._inner: dict[int, tuple[Session, frozenset[int]]] = {}
        self._seen: dict[int, NDArray[Any]] = {}

    def run(self, inputs: Sequence[NDArray[Any]]) -> None:
        self._session.run(inputs)
        if self._probes.calls:
            self._seen = {}
            self._session.replay(self._enter)

    def restart(self) -> None:
        self._session = open_session(self._loaded, self._probes)

    def saw(self, column: int) -> bool:
        return column in self._own or column in self._seen

    def tensor(self, column: int) -> NDArray[Any]:
        """Drop the array before the next run."""
        return self._session.tensor(column) if column in self._own else self._seen[column]

    def outputs(self) -> list[Any]:
        return self._session.outputs()

    def _enter(self, subgraph: int, inputs: Sequence[Any]) -> list[Any]:
        if subgraph not in self._inner:
            own = self._columns.intersection(self._loaded.model.columns_of(subgraph))
            probes = self._probes._replace(exposed=own, subgraph=subgraph)
            self._inner[subgraph] = open_session(self._loaded, probes), own
        session, own = self._inner[subgraph]
        session.run(inputs)
        self._seen |= {column: session.tensor(column).copy() for column in own - self._seen.keys()}
        session.replay(self._enter)
        return session.outputs()
