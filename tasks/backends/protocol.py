"""What a model format must offer: a reader, a runtime and a writer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.statistic import Repeats
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.graph.matrices import Matrix
from calispan.tasks.models.files import ModelFiles, Pieces
from calispan.tasks.models.model import Model
from calispan.tasks.schemes import WEIGHTS_ONLY
from calispan.tasks.schemes.blocks import BlockFormat, PackedWeight
from calispan.tasks.schemes.format import Grid
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.targets.target import Target


class Probes(NamedTuple):
    """What a session shows of a run. A column is an index into `Model.tensors`."""

    exposed: frozenset[int] = frozenset()
    """The columns whose values can be read."""
    reduce: bool = False
    """Whether each of the subgraph's columns is also reduced, inside the graph."""
    suspects: frozenset[int] = frozenset()
    """The columns that have been seen to hold values that are not tame. They can be read too."""
    derived: bool = True
    """If not, the columns that the session's `repeats` derive from others are not exposed."""
    subgraph: int | None = None
    """The one to run by itself, instead of the model's entry point."""
    calls: bool = False
    """Whether the session can `replay`."""
    as_stored: bool = False
    """If not, quantized weights are used as the floats that they stand for."""
    plain_kernels: bool = False
    """Whether to do without this processor's fast integer kernels, whose results are their own."""
    thin: bool = False
    """Whether a fixed share of a large tensor's values may stand for them all."""

    def shown(self, repeats: Repeats) -> frozenset[int]:
        """The exposed columns that a session with these repeats must give."""
        return self.exposed if self.derived else self.exposed - repeats.derived


PLAINLY = Probes()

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

    loaded: ModelFiles
    columns: dict[str, int]
    """Where it has the dequantized values of a tensor of this name."""


class Outcome(NamedTuple):
    """What a writer made of a recipe. Operators and tensors have the prepared model's names."""

    integer: Mapping[str, str]
    """The operators that did become integer, with their types."""
    grids: Mapping[str, Grid]
    """Of the activations that are stored as integers."""
    dynamic: Collection[str] = ()
    """Those of the `integer` operators that take and give floats, and round them as they run."""
    floats: Collection[str] = ()
    """The types of the operators in the file that touch a float, other than at a float end."""

    @property
    def computing(self) -> set[str]:
        """The `integer` operators, without those that only store their weights so."""
        return {name for name, kind in self.integer.items() if kind != WEIGHTS_ONLY}


class Timed(NamedTuple):
    name: str
    """The tensor that a kernel makes."""
    kernel: str
    seconds: float


class Reader(Protocol):
    def describe(self, path: Path, content: bytes) -> Model: ...

    def read_graph(self, files: ModelFiles) -> Graph: ...

    def without_defaults(self, content: bytes, names: Sequence[str]) -> bytes:
        """The model with these optional inputs as its last inputs, which must be fed."""


class Runtime(Protocol):
    MAY_ABORT: bool
    """Whether it can end the process, instead of raising, on a quantized model."""

    def open_session(self, files: ModelFiles, probes: Probes) -> Session:
        """Raises RuntimeError or ValueError if the runtime cannot load the model."""

    def float_view(
        self, files: ModelFiles, float_inputs: Collection[int], names: Collection[str]
    ) -> FloatView:
        """Have these inputs take floats, and the outputs and the named tensors give them."""

    def operator_times(self, files: ModelFiles, inputs: Sequence[NDArray[Any]]) -> list[Timed]:
        """For each kernel that can be timed, on one thread."""


class Writer(Protocol):
    """Each function gives a model's own file. Large weights go to its scratch folder, if any."""

    NEEDS: tuple[str, str]
    """The package that quantizing needs, and the extra that brings it."""
    HOLDS_THE_GIL: bool
    SIMPLIFICATIONS: tuple[str, ...]
    """The names of its rules, in the order that they apply."""
    EQUAL_FORMS: tuple[str, ...]
    """More rules, each of which writes the operator that it is named after as another."""

    def moved(self, files: ModelFiles, scratch: Path) -> bytes | None:
        """The same model with its large weights in that folder, if the format can have them so."""

    def prepare(self, files: ModelFiles, scheme: Scheme) -> bytes:
        """The same float model, in a form that the quantizer gets right."""

    def simplify(
        self, prepared: ModelFiles, rules: Collection[str], kept: Collection[str]
    ) -> bytes | None:
        """None if no rule applies. The `kept` tensors stay, and no name changes its values."""

    def edit(self, prepared: ModelFiles, edits: Edits) -> bytes: ...

    def quantizes(self, operator: Operator, target: Target) -> bool:
        """Whether such an operator is quantized, unless a recipe says otherwise."""

    def counts_as_float(self, operator: Operator) -> bool:
        """Whether a model that runs such an operator on floats fails to be integer-only."""

    def quantize(self, prepared: ModelFiles, edits: Edits, recipe: Recipe) -> tuple[bytes, Outcome]:
        """Make the edits, and quantize the result."""

    def with_fixed_shapes(self, prepared: ModelFiles, shapes: Sequence[tuple[int, ...]]) -> bytes:
        """With inputs of these shapes. Raises ValueError if the format cannot be changed so."""

    def exported(self, files: ModelFiles, original: Model, weights_name: str) -> list[Pieces]:
        """The file that takes the original's place, and one for weights that do not fit into it."""

    def export_ranges(
        self, ranges: Ranges, files: ModelFiles | None, to: str, profile_data: bool
    ) -> bytes:
        """The file that another quantizer loads."""


class Part(NamedTuple):
    """Some operators as a model of their own. Its large constants are given when it is opened."""

    content: bytes
    inputs: tuple[str, ...]
    weights: tuple[str, ...]
    outputs: tuple[str, ...]


RunPart = Callable[[Sequence[NDArray[Any]]], Sequence[NDArray[Any]]]
"""Raises RuntimeError or ValueError if the runtime fails."""
Rounded = tuple[Matrix, BlockFormat, PackedWeight]


class Cutter(Protocol):
    """A model that is open, to cut parts from."""

    @property
    def graph(self) -> Graph: ...

    @property
    def for_prompts(self) -> Graph:
        """The same, but a merged decoder has only the branch that needs no cache."""

    def part(
        self, operators: Sequence[Operator], ends: Sequence[str], outputs: Sequence[str]
    ) -> Part:
        """Of `for_prompts`. `ends` has all that the operators read from outside."""


class Packer(Protocol):
    """What a format must offer to be quantized block by block."""

    BLOCK_SIZES: tuple[int, ...]
    SHARES_PARTS: bool
    """Whether several threads can run one open part at once."""

    def block_format(self, matrix: Matrix, bits: int, block: int) -> BlockFormat:
        """The nearest that the runtime has a fast kernel for."""

    def open_cutter(self, files: ModelFiles) -> Cutter: ...

    def open_part(self, part: Part, weights: Sequence[NDArray[Any]], often: bool) -> RunPart:
        """`often` says whether it will run so often that a copy of the weights can repay itself."""

    def packed(
        self, files: ModelFiles, rounded: Iterable[Rounded], scratch: Path, rounds_inputs: bool
    ) -> bytes:
        """The model's own file. Only one of `rounded` need be in memory at a time."""
