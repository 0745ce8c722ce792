"""Recipe: every decision about one quantized model, as data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

FLOAT = "float32"
DTYPES = ("int8", "int16", "uint8")
"""The last is ONE's own scheme, whose weights are uint8 too, with one scale for each layer."""
UINT8_IS_FOR_CIRCLE = "--dtype uint8 is ONE's own scheme, for .circle models. Use --dtype int8."
PRECISIONS = (*DTYPES, FLOAT)
IO_TYPES = ("int8", "uint8", FLOAT)
Bounds = tuple[float, float]
SELECTION, SMOOTHING, EQUALISING = "selection", "smoothing", "equalising"
BIAS_CORRECTION, ROTATION, ROUNDING = "bias correction", "rotation", "rounding"
STEPS = (SELECTION, BIAS_CORRECTION, SMOOTHING, ROTATION, EQUALISING, ROUNDING)


class Decision(NamedTuple):
    dtype: str
    why: str = ""
    """Said only where it differs from the rest of the model."""


@dataclass(frozen=True, repr=False)
class Recipe:
    """What `quantize` decided. With the same data, it always gives the same model."""

    method: str
    dtype: str
    """The activations' type, where no operator has one of its own."""
    weight_bits: int
    """Weights are stored as int8, with a scale per channel, and use this many of its bits."""
    ranges: Mapping[str, Bounds]
    """By tensor. One that has no usable range is left out."""
    operators: Mapping[str, Decision]
    """By the name of each operator's first output. One that is left out stays in float."""
    ends: Mapping[str, Decision] = field(default_factory=dict)
    """The types of the float model's inputs and outputs, in a format where those can change."""
    integer_only: bool = False
    held_out: bool = False
    """Whether some samples were kept out of calibration."""
    model_digest: str = ""
    steps: Mapping[str, float | None] = field(default_factory=dict)
    """The passes that are applied, each with the decibels that it gained, if that is known."""

    @property
    def label(self) -> str:
        """Its name among the candidates. "minmax" alone is always the plain model."""
        steps = [step for step in STEPS[1:] if step in self.steps]
        plain_name = self.method == "minmax" and SELECTION in self.steps
        return " + ".join([self.method, *(steps or [SELECTION] * plain_name)])

    def precision(self, operator: str) -> str:
        return self.operators[operator].dtype if operator in self.operators else FLOAT

    def deciding(
        self, decision: Decision, operators: Iterable[str] = (), ends: Iterable[str] = ()
    ) -> "Recipe":
        return replace(
            self,
            operators={**self.operators, **dict.fromkeys(operators, decision)},
            ends={**self.ends, **dict.fromkeys(ends, decision)},
        )

    def __repr__(self) -> str:
        raised = sum(bool(decision.why) for decision in self.operators.values())
        return f"<Recipe: {self.dtype} by {self.method}, {raised:,} operators apart>"
