"""Model: what calibration needs to know about a model file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from calispan.tasks.graph.tensors import InputSpec, Tensor
from calispan.tasks.support.errors import CalispanError, listing, one_of, plural

STREAM, RESET = STATES = ("stream", "reset")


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


class Pixels(NamedTuple):
    """What a model's own metadata says about its images. Whatever it does not say is None."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: str | None = None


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
    scratch: Path | None = None
    """The folder that has its weight files, if it is a working copy of the user's model."""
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
    pixels: Pixels = field(default_factory=Pixels)
    stateful: frozenset[int] = frozenset()
    """The entry points' subgraphs that keep values from one call to the next."""
    state: str = ""
    """One of `STATES`, if the user has said."""
    optional_inputs: tuple[InputSpec, ...] = ()
    """Those that have a default value, and count as constants."""
    overridden: tuple[str, ...] = ()
    """Those that have a default in the file, but are fed. They are the last of `inputs`."""
    feedback: tuple[tuple[int, int], ...] = ()
    """The place of each output that goes to the next sample, with that of the input."""
    origin: str = ""
    """What the user gave, if `path` is only its export."""
    home: Path | None = None
    """The folder with its Hugging Face configuration and processor, if it has one."""

    @property
    def argument(self) -> str:
        """What gives a command this model."""
        return self.origin or str(self.path.absolute())

    def entered_by(self, signature: str | None) -> "Model":
        if not signature:
            return self
        for name, subgraph, inputs, outputs in self.signatures:
            if name == signature:
                return replace(self, signature=name, entry=subgraph, inputs=inputs, outputs=outputs)
        names = listing((each.name for each in self.signatures), 20)
        remedy = f"Choose from {names}." if names else "It has none, so leave the name out."
        raise CalispanError(f"{self.label}: has no signature '{signature}'. {remedy}")

    def with_state(self, state: str | None) -> "Model":
        if not state:
            return self
        one_of("state", state, STATES)
        if state == RESET and self.feedback:
            raise CalispanError("--state reset and --feed-back contradict each other. Give one.")
        if state == STREAM and not self.keeps_state:
            raise CalispanError(
                f"{self.label}: keeps no state of its own, so --state stream would do nothing. "
                "Leave it out. For state that enters as an input, give --feed-back."
            )
        return replace(self, state=state)

    def feeding_back(self, pairs: Mapping[str, str] | None) -> "Model":
        """From the names of outputs to those of inputs."""
        if not pairs:
            return self
        inputs = [spec.name for spec in self.inputs]
        found = tuple(
            (self._place("output", self.outputs, x), self._place("input", inputs, y))
            for x, y in pairs.items()
        )
        if len({place for _, place in found}) < len(found):
            raise CalispanError("--feed-back gives one input two outputs. Give it one.")
        if len(found) == len(inputs):
            raise CalispanError(f"{self.label}: --feed-back leaves no input for the data.")
        return replace(self, feedback=found, state=STREAM)

    def _place(self, side: str, names: Sequence[str], name: str) -> int:
        """A converter calls a signature's "x" the tensor "serving_default_x:0"."""
        short = [re.sub(r"^serving_default_|:\d+$", "", x) for x in names]
        if name not in names and short.count(name) != 1:
            raise CalispanError(
                f"{self.label}: has no {side} '{name}' for --feed-back. Its {side}s are "
                f"{listing(names, 20)}. The output comes first."
            )
        return names.index(name) if name in names else short.index(name)

    @property
    def for_data(self) -> "Model":
        """With only the inputs that samples hold."""
        fed = {place for _, place in self.feedback}
        inputs = tuple(spec for place, spec in enumerate(self.inputs) if place not in fed)
        return replace(self, inputs=inputs) if fed else self

    @property
    def feedback_flags(self) -> list[str]:
        pairs = (f"{self.outputs[x]}={self.inputs[y].name}" for x, y in self.feedback)
        return [word for pair in pairs for word in ("--feed-back", pair)]

    @property
    def keeps_state(self) -> bool:
        return bool(self.stateful or self.feedback)

    @property
    def streams(self) -> bool:
        """Whether each sample runs from the state that the one before it left."""
        return self.state == STREAM and (self.entry in self.stateful or bool(self.feedback))

    @property
    def streams_inside(self) -> bool:
        """Whether some of that state is inside the runtime."""
        return self.state == STREAM and self.entry in self.stateful

    def check_state(self) -> None:
        if self.entry in self.stateful and not self.state:
            raise CalispanError(
                f"{self.label}: keeps state from one call to the next, and its ranges depend on "
                "that. Add --state stream if the samples follow each other in time, or --state "
                "reset if your program resets the model before each one."
            )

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
