"""Graph: a model's operators, as rules that hold in any format need to see it.

It is only a view. Changes go through the model's backend, so nothing unknown is lost.
The operators of a subgraph come just before the one that calls it, which also reads its outputs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from calispan.tasks.graph.tensors import Tensor, TensorKey

Shape = tuple[int | None, ...]


class Kind(Enum):
    """What an operator does, whatever its format calls it."""

    CONVOLUTION = auto()
    PRODUCT = auto()
    """A matrix product."""
    ATTENTION = auto()
    """Both products of an attention layer, with the softmax between them. It has no weights."""
    LOOKUP = auto()
    NORM = auto()
    ADD = auto()
    MULTIPLY = auto()
    SELECT = auto()
    """Takes each value from one of its inputs, or zero."""
    FILL = auto()
    SOFTMAX = auto()
    SIGMOID = auto()
    RECTIFIER = auto()
    """Cuts values off below zero, or outside fixed bounds."""
    SLOPED = auto()
    """Scales negative values, as a leaky ReLU does."""
    POOL = auto()
    """Pools or resizes each channel of an image by itself."""
    MEAN = auto()
    PAD = auto()
    MEASURE = auto()
    """Gives a tensor's shape or size, whatever its values."""
    CAST = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    SLICE = auto()
    EXPAND = auto()
    CONCAT = auto()
    RECURRENT = auto()
    CALL = auto()
    """Runs subgraphs, as a branch or a loop does."""
    OTHER = auto()


MOVING = frozenset({Kind.CAST, Kind.RESHAPE, Kind.TRANSPOSE, Kind.SLICE, Kind.EXPAND, Kind.CONCAT})
"""The kinds that pass values on without computing new ones."""
LAYERS = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.LOOKUP)
"""The kinds whose weights can be integers."""
_IDLE = (Kind.MEASURE, Kind.FILL, Kind.CALL)


class TensorType(NamedTuple):
    dtype: str = ""
    """As NumPy names it, or "" if unknown."""
    shape: Shape | None = None
    """None if the rank is unknown."""

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")


class Layer(NamedTuple):
    """How an operator applies weights. Negative axes count from the end."""

    data: int
    """Which input the weights are applied to."""
    weights: int
    """Which input they are."""
    input_axis: int = -1
    output_axis: int = -1
    weight_axis: int | None = None
    """The axis of the weights that runs over the output's channels, if one does."""
    bias: int | None = None
    """Which input is added to each channel, if the operator can take one."""
    weight_input_axis: int | None = None
    """The axis of the weights that runs over the input's channels, where passes can tune them."""


class Window(NamedTuple):
    """How a convolution moves over its input, with an entry for each spatial axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | None
    """All starts and then all ends; or None, for as much as keeps the size, more at the end."""


@dataclass(frozen=True, eq=False)
class Operator:
    op_type: str
    kind: Kind
    inputs: tuple[str, ...]
    """By name, with "" for an optional one that is left out."""
    outputs: tuple[str, ...]
    layouts: tuple[Layer, ...] = ()
    """The ways in which it can apply weights. `Graph.layer` says which, if any, it uses."""
    permutation: tuple[int, ...] | None = None
    axis: int = 0
    """Of a CONCAT or a LOOKUP; or, of a POOL, that of the channels."""
    axes: tuple[int, ...] | None = None
    """That a MEAN is taken over, if known."""
    pads: tuple[tuple[int, int], ...] | None = None
    """Of a PAD, before and after each axis, if it is known to pad with zeros."""
    controls: Collection[int] = ()
    """The inputs that steer it, as sizes, scales or bounds do, and are no signal."""
    alias: str = ""
    """Its own name, in a format where operators have one."""
    spreads: bool = False
    """Whether it is a transposed convolution, which applies its weights once per input value."""
    window: Window | None = None
    clamps: bool = False
    """Whether an activation that does not commute with scaling, such as ReLU6, is fused into it."""
    subgraph: int = 0
    activates: bool = False
    """Whether any activation is."""
    epsilon: float = 0.0
    """Of a batch norm."""

    @property
    def name(self) -> str:
        """An operator is known by its first output."""
        return next(filter(None, self.outputs), "")

    @property
    def computes(self) -> bool:
        """As opposed to making constants, or moving or measuring its inputs."""
        return any(self.inputs) and self.kind not in (*MOVING, *_IDLE)

    @property
    def gives_probabilities(self) -> bool:
        return self.kind is Kind.SOFTMAX and "log" not in self.op_type.lower()

    def __str__(self) -> str:
        return f"{self.name} ({self.op_type})"


class Scope(NamedTuple):
    """One subgraph's ends."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_entry: bool


@dataclass(frozen=True, eq=False)
class Graph:
    """Operators are in the file's order, and every tensor has a name of its own."""

    scopes: Mapping[int, Scope]
    operators: tuple[Operator, ...]
    types: Mapping[str, TensorType]
    constants: Mapping[str, NDArray[Any]]
    keyed: Mapping[TensorKey, str]
    """The name that each observed tensor has here, which differs where the file repeats one."""

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """Those of every entry point."""
        return tuple(x for scope in self.scopes.values() if scope.is_entry for x in scope.inputs)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(x for scope in self.scopes.values() if scope.is_entry for x in scope.outputs)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The inputs of every subgraph."""
        return tuple(name for scope in self.scopes.values() for name in scope.inputs)

    def name_of(self, tensor: Tensor) -> str:
        return self.keyed[tensor.key]

    def type_of(self, name: str) -> TensorType:
        return self.types.get(name, TensorType())

    @cached_property
    def makers(self) -> dict[str, Operator]:
        return {name: op for op in self.operators for name in op.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Operator]]:
        readers = defaultdict(list)
        for operator in self.operators:
            for name in dict.fromkeys(filter(None, operator.inputs)):
                readers[name].append(operator)
        return readers

    @cached_property
    def fixed(self) -> set[str]:
        """The constants, and whatever is computed from them alone."""
        fixed = set(self.constants)
        for operator in self.operators:
            given = set(filter(None, operator.inputs))
            if given and given <= fixed and not operator.op_type.lower().startswith("random"):
                fixed.update(filter(None, operator.outputs))
        return fixed

    @cached_property
    def has_attention(self) -> bool:
        """Whether two activations are multiplied as matrices, as in a transformer."""
        products = (op for op in self.operators if op.kind in (Kind.PRODUCT, Kind.ATTENTION))
        return any(not self.layer(op) and op.name not in self.fixed for op in products)

    def layer(self, operator: Operator) -> Layer | None:
        """How this operator applies weights, if it has any."""
        fixed = [name in self.fixed for name in operator.inputs]
        for layout in operator.layouts:
            if len(fixed) > max(layout[:2]) and fixed[layout.weights] and not fixed[layout.data]:
                return layout
        return None

    def bias(self, operator: Operator) -> str:
        """The name of a layer's constant bias, or ""."""
        layer = self.layer(operator)
        if not layer or layer.bias is None or layer.bias >= len(operator.inputs):
            return ""
        return operator.inputs[layer.bias] if operator.inputs[layer.bias] in self.fixed else ""

    def floats(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.type_of(name).is_float]
