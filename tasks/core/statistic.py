"""Statistic: something observed in a model's tensors, which can be merged and stored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Graph
from calispan.tasks.graph.tensors import Tensor

Arrays = Mapping[str, NDArray[Any]]


class Repeats(NamedTuple):
    """The values that a statistic need not read again."""

    twins: Mapping[int, int] = {}
    """For each column that only rearranges another, that one."""
    steady: frozenset[int] = frozenset()
    """The columns that are the same in every run."""
    rectified: Mapping[int, int] = {}
    """For a column that is another with its negative values set to zero, that one.

    That one is tame, and is not itself derived. No two columns have the same.
    """

    @property
    def derived(self) -> frozenset[int]:
        return frozenset([*self.twins, *self.rectified])


class Observation(NamedTuple):
    """What consecutive samples of one shape left in the observed tensors."""

    samples: int
    minima: NDArray[np.float32]
    """Samples by tensors, from plain reductions."""
    maxima: NDArray[np.float32]
    doubtful: Sequence[tuple[int, int]]
    """The (sample, column) pairs whose reductions met a value that is not tame, or none."""
    values: Callable[[int, int], NDArray[Any]]
    """One sample's values in one column. They last only until the next observation."""
    columns: Mapping[int, int] | None = None
    """For one run of one subgraph: its own columns, each with its place in the extremes."""
    continues: bool = False
    """Whether that run belongs to the same sample as the observation before."""
    repeats: Repeats = Repeats()

    def has(self, column: int) -> bool:
        return self.columns is None or column in self.columns


class Variable(NamedTuple):
    """One array of the run store, and of the xarray Dataset."""

    dimensions: tuple[str, ...]
    values: NDArray[Any]
    is_coordinate: bool = False


class Collector(Protocol):
    """One thread's running count. It is used again for that thread's next chunk."""

    @property
    def reads(self) -> Collection[int]:
        """The columns whose values it needs from every sample. Doubtful ones it always gets."""

    def add(self, observation: Observation) -> None: ...

    def drain(self) -> "Statistic":
        """Everything added since the last call."""


class Statistic(Protocol):
    """A frozen result for some runs. Its bytes must not depend on how they were grouped."""

    reads_derived: ClassVar[bool]
    """If not, it is not shown the columns that `Repeats` derives from others."""
    is_large: ClassVar[bool]
    """Whether a job should hold as few partial results as it can."""

    @property
    def tables(self) -> Arrays:
        """Its arrays of runs by tensors. A total over all runs has none."""

    @classmethod
    def collector(cls, tensors: Sequence[Tensor], graph: Callable[[], Graph | None]) -> Collector:
        """`graph` reads the model, if there is one, for a statistic that needs it."""

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        """Of the runs of all parts, in that order."""

    def of_runs(self, rows: Any) -> Self | None:
        """Of these runs only, or None if it cannot give runs back."""

    def of_tensors(self, columns: Sequence[int]) -> Self:
        """Of these columns, numbered anew. Column -1 is one that was never observed."""

    def state(self) -> Arrays:
        """A compact form, which goes from one task to the next and into checkpoints."""

    @classmethod
    def from_state(cls, state: Arrays) -> Self: ...

    def variables(self, tensors: Sequence[Tensor]) -> dict[str, Variable]:
        """The form that users see. Names must differ from those of other statistics."""

    @classmethod
    def from_variables(cls, stored: Arrays) -> Self: ...
