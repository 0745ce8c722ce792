"""Model: what calibration needs to know about a model file. Session: a way to run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, plural
from calispan.tasks.core.tensors import InputSpec, Tensor


@dataclass(frozen=True, repr=False)
class Model:
    """A model file's inputs and observable tensors. It holds no weights."""

    label: str
    path: Path
    format: str
    digest: str
    """The file's SHA-256, extended by those of any weight files."""
    file_digest: str
    inputs: tuple[InputSpec, ...]
    tensors: tuple[Tensor, ...]
    outputs: tuple[str, ...]
    operators: int
    skipped: int
    """How many inputs and operator outputs are not floats, and so are not observed."""
    weight_files: tuple[Path, ...] = ()
    copied_outputs: int = 0
    """How many outputs repeat an input or another output."""
    refusal: str = ""
    """Why it cannot be calibrated, if it cannot."""
    caveat: str = ""
    """What a calibration leaves out, if anything."""

    def check_calibratable(self) -> None:
        if self.refusal:
            raise CalispanError(f"{self.label}: {self.refusal}")

    def __repr__(self) -> str:
        return (
            f"<Model {self.label}: {self.format}, {plural(self.operators, 'operator')}, "
            f"{plural(len(self.tensors), 'float tensor')}>"
        )


class Node(NamedTuple):
    """An operator of the main graph, with its tensors by name."""

    op_type: str
    inputs: list[str]
    outputs: list[str]


class Wiring(NamedTuple):
    nodes: list[Node]
    scalars: dict[str, float]
    """The float constants that hold a single value."""


class FloatView(NamedTuple):
    """A quantized model, adapted to run as a float one."""

    model: Model
    content: bytes
    columns: dict[str, int]
    """Where `model` has the dequantized values of a tensor of this name."""


class Session(Protocol):
    """One thread's runnable copy of a model. A column is an index into `Model.tensors`."""

    def run(self, inputs: Sequence[NDArray[Any]]) -> None:
        """Run one sample. Raises RuntimeError with the runtime's own words if that fails."""

    def reductions(self) -> NDArray[np.float32]:
        """Each column's minimum, maximum and sum in the last run, as three rows."""

    def tensor(self, column: int) -> NDArray[Any]:
        """An exposed column's values; in its own shape unless the session reduces.

        Drop the array before the next run.
        """

    def outputs(self) -> list[NDArray[Any]]:
        """The model's own outputs."""
