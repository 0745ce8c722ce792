"""Model: what calibration needs to know about a model file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from calispan.tasks.core.errors import CalispanError, listing, plural
from calispan.tasks.core.tensors import InputSpec, Tensor


class Signature(NamedTuple):
    """An entry point."""

    name: str
    subgraph: int
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...]


class Subgraph(NamedTuple):
    """One whose tensors are observed."""

    number: int
    role: str
    """Such as "the body of op_3 (WHILE)"."""
    entries: frozenset[int]
    """The entry points' subgraphs that can reach it."""
    host: int
    """The subgraph that it runs as a part of. Only a function's call differs from its own."""

    def __str__(self) -> str:
        return f"subgraph {self.number} ({self.role})"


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
    subgraphs: tuple[Subgraph, ...] = ()
    """Empty if there is only the main graph."""
    signatures: tuple[Signature, ...] = ()
    signature: str = ""
    """The one that `inputs` and `outputs` are of, if one was chosen."""
    entry: int = 0
    """The subgraph that samples enter by."""

    def entered_by(self, signature: str | None) -> "Model":
        if not signature:
            return self
        for name, subgraph, inputs, outputs in self.signatures:
            if name == signature:
                return replace(self, signature=name, entry=subgraph, inputs=inputs, outputs=outputs)
        names = listing((each.name for each in self.signatures), 20)
        remedy = f"Choose from {names}." if names else "It has none, so leave the name out."
        raise CalispanError(f"{self.label}: has no signature '{signature}'. {remedy}")

    def columns_of(self, subgraph: int) -> list[int]:
        """The places in `tensors` that one run of that subgraph fills."""
        hosted = {subgraph, *(each.number for each in self.subgraphs if each.host == subgraph)}
        return [column for column, t in enumerate(self.tensors) if t.key.subgraph in hosted]

    def check_calibratable(self) -> None:
        if self.refusal:
            raise CalispanError(f"{self.label}: {self.refusal}")
        for position, spec in enumerate(self.inputs):
            if spec.dtype.kind == "O":
                raise CalispanError(
                    f"{self.label}: input {position} is not numeric. Export it with numeric inputs."
                )

    def __repr__(self) -> str:
        return (
            f"<Model {self.label}: {self.format}, {plural(self.operators, 'operator')}, "
            f"{plural(len(self.tensors), 'float tensor')}>"
        )


class Loaded(NamedTuple):
    """A model with its bytes, which need not be in any file."""

    model: Model
    content: bytes
