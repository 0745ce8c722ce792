"""Recipe: every decision about one quantized model, as data."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from calispan.tasks.schemes.scheme import ACTIVATIONS, FLOAT, Scheme
from calispan.tasks.targets.target import Target

Bounds = tuple[float, float]
SELECTION = "selection"


class Reason(Enum):
    """Why an operator, an input or an output differs from the rest of the model."""

    ASKED = "it was asked for"
    CALL = "the tensors that enter and leave a subgraph are floats"
    DYNAMIC = "its integer kernel takes and gives floats"
    FASTER = "its dynamic kernel is the fastest on this target"
    FLOAT64 = "it computes in float64"
    LACKING = "the target has no such integer operator"
    MASK = "it touches an attention mask"
    MEASURED = "its noise adds to that of other layers"
    NO_INTEGER_FORM = "the quantizer has no integer form of it"
    NO_SIGNAL = "it holds no signal"
    NOT_SELECTED = "it has no weights, and lies between no two convolutions"
    PASSED_OVER = "it only picks among float values, or has no integer kernel in this form"
    SLOW = "that is faster on this target"
    STEERING = "it handles shapes, indices or scales, which must stay exact"
    UNENTERED = "no sample entered its subgraph"
    UNFIT = "it touches a range that no scale can cover"
    WHOLE = "it holds classes, counts or indices, which must stay exact"


class Decision(NamedTuple):
    scheme: Scheme
    reason: Reason | None = None
    detail: str = ""
    """Words that say more than the reason's own, such as what was measured."""

    @property
    def why(self) -> str:
        return self.detail or (self.reason.value if self.reason else "")


@dataclass(frozen=True, repr=False)
class Recipe:
    """What `quantize` decided. With the same data, it always gives the same model."""

    method: str
    target: Target
    ranges: Mapping[str, Bounds]
    """By tensor. One that has no usable range is left out."""
    operators: Mapping[str, Decision]
    """By the name of each operator's first output. One that is left out stays in float."""
    io: Mapping[str, Decision] = field(default_factory=dict)
    """The types of the float model's inputs and outputs, on a target where those can change."""
    held_out: bool = False
    """Whether some samples were kept out of calibration."""
    model_digest: str = ""
    steps: Mapping[str, float | None] = field(default_factory=dict)
    """The steps that are applied, each with the decibels that it gained, if that is known."""

    @property
    def label(self) -> str:
        """Its name among the candidates. "minmax" alone is always the plain model."""
        steps = [step for step in self.steps if step != SELECTION]
        plain_name = self.method == "minmax" and SELECTION in self.steps
        return " + ".join([self.method, *(steps or [SELECTION] * plain_name)])

    @cached_property
    def key(self) -> str:
        """The same for all recipes that give the same model."""
        names = (
            [(x, y.scheme.name) for x, y in each.items()] for each in (self.operators, self.io)
        )
        facts = self.target, sorted(self.steps), list(self.ranges.items()), *names
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]

    @cached_property
    def integer(self) -> set[str]:
        """The operators that are to be quantized."""
        return {name for name, decision in self.operators.items() if decision.scheme != FLOAT}

    @cached_property
    def static(self) -> set[str]:
        """Those of them whose activations are rounded by the recipe's ranges."""
        return {name for name in self.integer if not self.operators[name].scheme.is_hybrid}

    def scheme(self, operator: str) -> Scheme:
        return self.operators[operator].scheme if operator in self.operators else FLOAT

    def deciding(
        self, decision: Decision, operators: Iterable[str] = (), io: Iterable[str] = ()
    ) -> "Recipe":
        return replace(
            self,
            operators={**self.operators, **dict.fromkeys(operators, decision)},
            io={**self.io, **dict.fromkeys(io, decision)},
        )

    def with_steps(self, *names: str, ranges: Mapping[str, Bounds] | None = None) -> "Recipe":
        """`ranges` are those of the tensors that the steps add."""
        steps = {**self.steps, **{name: self.steps.get(name) for name in names}}
        return replace(self, steps=steps, ranges={**self.ranges, **(ranges or {})})

    def __repr__(self) -> str:
        raised = sum(bool(decision.reason) for decision in self.operators.values())
        return f"<Recipe: {self.target.scheme.name} by {self.method}, {raised:,} operators apart>"


def named_scheme(name: str, target: Target) -> Scheme:
    """The one that users call so."""
    weights = target.scheme.weights
    others = (Scheme(weights, x) for x in ACTIVATIONS.values())
    return next(
        each
        for each in (target.scheme, target.wide, FLOAT, *target.hybrids, *others)
        if each.name == name
    )
