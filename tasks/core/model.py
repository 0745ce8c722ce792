"""Model: what calibration needs to know about a model file."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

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


class Loaded(NamedTuple):
    """A model with its bytes, which need not be in any file."""

    model: Model
    content: bytes
