"""What a model format must offer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.grid import Grid
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.statistic import Repeats
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.model import Loaded, Model


class Probes(NamedTuple):
    """What a session shows of a run. A column is an index into `Model.tensors`."""

    exposed: frozenset[int] = frozenset()
    """The columns whose values can be read."""
    reduce: bool = False
    """Whether each of the subgraph's columns is also reduced, inside the graph."""
    suspects: frozenset[int] = frozenset()
    """The exposed columns that have been seen to hold values that are not tame."""
    shaped: bool = True
    """If not, exposed values may come in any order, which can be faster."""
    subgraph: int | None = None
    """The one to run by itself, instead of the model's entry point."""
    calls: bool = False
    """Whether the session can `replay`."""
    as_stored: bool = False
    """If not, quantized weights are used as the floats that they stand for."""


Enter = Callable[[int, Sequence[Any]], list[Any]]
"""Runs one subgraph on these inputs, and gives its outputs."""


class Session(Protocol):
    """One thread's runnable copy of a model."""

    def run(self, inputs: Sequence[NDArray[Any]]) -> None:
        """Run one sample. Raises RuntimeError with the runtime's own words if that fails."""

    def reductions(self) -> NDArray[np.float32]:
        """Each column's minimum, maximum and sum in the last run, as three rows.

        The sum is 0 where no guard is needed. They can be relied on once every column that
        `untrusted` names is among the suspects.
        """

    @property
    def repeats(self) -> Repeats:
        """Known only to a session that reduces."""

    def tensor(self, column: int) -> NDArray[Any]:
        """An exposed column's values, or a steady one's that are not tame.

        Drop the array before the next run.
        """

    def outputs(self) -> list[NDArray[Any]]:
        """The model's own outputs."""

    def replay(self, enter: Enter) -> None:
        """Call `enter` for each branch and each turn of a loop that the last run went through.

        No runtime shows what happens inside those, so each is run again, as a model of its own.
        """


class FloatView(NamedTuple):
    """A quantized model, adapted to run as a float one."""

    loaded: Loaded
    columns: dict[str, int]
    """Where it has the dequantized values of a tensor of this name."""


class Built(NamedTuple):
    """A quantized model. Operators and tensors go by their names in the prepared one."""

    content: bytes
    integer: Mapping[str, str]
    """The operators that did become integer, with their types."""
    grids: Mapping[str, Grid]
    """Of the activations that are stored as integers."""
    dynamic: Collection[str] = ()
    """Those of the `integer` operators that take and give floats, and round them as they run."""
    floats: Collection[str] = ()
    """The types of the operators in the file that touch a float, other than at a float end."""


class Backend(Protocol):
    MAY_ABORT: bool
    """Whether its runtime can end the process, instead of raising, on a quantized model."""
    INTEGER_ENDS: bool
    """Whether a quantized model takes and gives integers."""
    WHY_PASSED_OVER: str
    """Why an operator can stay in float although its recipe says otherwise."""
    BUILDS_IN_PYTHON: bool
    """Whether quantizing holds the GIL."""

    def describe(self, path: Path, content: bytes) -> Model: ...

    def without_defaults(self, content: bytes, names: Sequence[str]) -> bytes:
        """The model with these optional inputs as its last inputs, which must be fed."""

    def with_defaults(self, content: bytes, original: Model) -> bytes:
        """Undo that in a model that was made from the original."""

    def read_graph(self, loaded: Loaded) -> Graph: ...

    def open_session(self, loaded: Loaded, probes: Probes) -> Session:
        """Raises RuntimeError or ValueError if the runtime cannot load the model."""

    def float_view(
        self, loaded: Loaded, float_inputs: Collection[int], names: Collection[str]
    ) -> FloatView:
        """Have these inputs take floats, and the outputs and the named tensors give them."""

    def export_ranges(
        self, ranges: Ranges, loaded: Loaded | None, to: str, profile_data: bool
    ) -> bytes:
        """The file that one of the format's targets loads."""

    def check_quantizable(self, model: Model, dtype: str) -> None: ...

    def weight_bits(self, dtype: str) -> tuple[int, ...]:
        """The widths that weights can have beside such activations, with the default first."""

    def prepare(self, loaded: Loaded, dtype: str) -> bytes:
        """The same float model, in a form that the quantizer gets right."""

    def edit(self, prepared: Loaded, edits: Edits) -> bytes: ...

    def quantizes(self, operator: Operator) -> bool:
        """Whether such an operator is quantized, unless a recipe says otherwise."""

    def counts_as_float(self, operator: Operator) -> bool:
        """Whether a model that runs such an operator on floats fails to be integer-only."""

    def deployment_caveat(self, quantized: Loaded) -> str:
        """What stands in the way of running it on the format's own runtime, if anything."""

    def quantize(self, prepared: Loaded, edits: Edits, recipe: Recipe) -> Built:
        """Make the edits, and quantize the result."""
