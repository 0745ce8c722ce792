"""Edits: changes to a float model, which steps decide on and its writer makes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from calispan.tasks.schemes.format import QuantizedWeight

SMOOTHED, ROTATED, EQUALISED = "/smoothed", "/rotated", "/equalised"


class LayerEdit(NamedTuple):
    weights: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    """From the stored weights to the new ones. It is called late, since weights are large."""
    bias: NDArray[Any] | None = None
    """The new one, with an entry for each output channel, whether or not there was one before."""
    quantized: QuantizedWeight | None = None
    """The new weights as integers, for a writer to store as they are."""
    absorbed: tuple[str, ...] = ()
    """The operators after it whose work it now does, in order. It takes the last one's place."""
    source: str = ""
    """The tensor that it reads instead of its input, if it now does the work in between."""


class InputEdit(NamedTuple):
    """Some layers read `tensor * scale + offset` instead."""

    readers: tuple[str, ...]
    scale: NDArray[Any]
    """Shaped to broadcast."""
    offset: NDArray[Any] | None
    rotation: int = 0
    """If not 0, groups of that many channels are rotated first."""

    @property
    def suffix(self) -> str:
        """What the new tensor adds to the name of the old."""
        return ROTATED if self.rotation else SMOOTHED


@dataclass(frozen=True, eq=False)
class Edits:
    """What nothing reads afterwards is removed."""

    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Tensors that become constants with these values."""
    layers: Mapping[str, LayerEdit] = field(default_factory=dict)
    inputs: Mapping[str, InputEdit] = field(default_factory=dict)
    rescaled: frozenset[str] = frozenset()
    """Tensors whose values change. They gain `EQUALISED`, so as not to pass for the original."""
    tables: Mapping[str, QuantizedWeight] = field(default_factory=dict)
    """By lookup, its table with a scale for each row, for a writer that stores it so."""
