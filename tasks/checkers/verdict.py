"""Verdict: what a target's checker says about one model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

RUN, COMPILED, BY_RULE = "run", "compiled", "checked by rule"


class Fault(NamedTuple):
    name: str
    """The tensor that the operator makes, in the quantized file. Empty if that is not known."""
    op_type: str
    why: str

    def __str__(self) -> str:
        return f"{self.name} ({self.op_type}): {self.why}" if self.name else self.why


class Verdict(NamedTuple):
    how: str
    by: str
    faults: Sequence[Fault] = ()
    figures: str = ""
    """What else it reports, in sentences."""
    outputs: Sequence[Sequence[NDArray[Any]]] = ()
    """For each sample, as floats, if it ran the model."""

    def __str__(self) -> str:
        done = f"{self.how} by {self.by}" if self.by else f"only {self.how}"
        return f"The model was {done}. {self.figures}".strip()
