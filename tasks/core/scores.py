"""Scores: how close a quantized model comes to its float model."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.divergence import LanguageScores
from calispan.tasks.support.text_table import Row

RUINED_DB, POOR_OUTPUT_DB, POOR_PART_DB = 6, 15, 10
# Plain rounding to 4 bits costs a small language model about 0.25.
POOR_KL, _RUINED_KL = 0.5, 1.5
DIVERGENCE = "KL divergence"
"""The part of a language model's logits whose `noise` is that. It adds up as noise does."""


class PartScore(NamedTuple):
    output: str
    part: str
    noise: float
    """Error power over signal power."""
    fault: str = ""
    """What is wrong with it, if it cannot be given in decibels."""
    error_db: float = 0.0
    """The standard error of `sqnr_db`, from how much the samples differ."""
    signal: float = 0.0
    agreement: float | None = None
    """For classes, counts or indices. Half of the share that differs stands for their noise."""
    selected: bool = False
    """Whether the tensors that go into its selection are judged in its place."""
    advisory: bool = False
    """Whether only --min-sqnr judges it, since it is a language model's logits."""

    @property
    def sqnr_db(self) -> float:
        return decibels(self.noise) or 0.0

    @property
    def ruined(self) -> bool:
        if self.part == DIVERGENCE:
            return self.noise > _RUINED_KL
        return bool(self.fault) or (self.sqnr_db < RUINED_DB and not self.advisory)

    def __str__(self) -> str:
        if self.part == DIVERGENCE:
            return f"{self.output} has a {DIVERGENCE} of {self.noise:.3g}"
        place = self.output if self.part == "whole" else f"{self.part} of {self.output}"
        if self.agreement is not None:
            return f"{place} agrees only {self.agreement:.0%} of the time"
        return f"{place} {self.fault or f'has {self.sqnr_db:.1f} dB'}"


class Measure(NamedTuple):
    """The user's own measure, such as accuracy, for both models."""

    name: str
    float_model: float
    quantized: float
    error: float = 0.0
    """The standard error of the drop."""
    is_binary: bool = False
    flaw: str = ""
    """Why it cannot tell a good model from a bad one, if it cannot."""
    lower_is_better: bool = False

    @property
    def drop(self) -> float:
        """How much worse the quantized model is."""
        return self.lead(self.float_model, self.quantized)

    def lead(self, value: float, other: float) -> float:
        return other - value if self.lower_is_better else value - other

    def __str__(self) -> str:
        return f"{self.name} {self.quantized:.4g} (float: {self.float_model:.4g})"


@dataclass(frozen=True)
class Scores:
    """Over all outputs, and for each. None marks a measure that does not apply."""

    sqnr_db: float | None
    """From the mean of the outputs' noise-to-signal ratios, so that none hides another."""
    cosine: float | None
    top1: float | None
    outputs: tuple[Row, ...]
    parts: tuple[PartScore, ...] = ()
    metric: Measure | None = None
    language: LanguageScores | None = None
    by_sample: NDArray[np.float64] = field(
        default_factory=lambda: np.zeros((0, 2)), compare=False, repr=False
    )
    """Each sample's SQNR in dB and its top-1 agreement, or NaN. For the first entry point."""

    @property
    def ruined(self) -> list[PartScore]:
        """Worst first."""
        return sorted((part for part in self.parts if part.ruined), key=lambda part: -part.noise)

    @property
    def rows_match(self) -> float | None:
        """The share of selected rows that both models give, for the worst such output."""
        shares = (row.get("rows_match") for row in self.outputs)
        return min((share for share in shares if share is not None), default=None)

    @property
    def poor_parts(self) -> list[PartScore]:
        """Of the float outputs, worst first."""
        return [
            part
            for part in self._of_floats()
            if (part.noise > POOR_KL if part.part == DIVERGENCE else part.sqnr_db < POOR_PART_DB)
            and not part.advisory
        ]

    def _of_floats(self) -> list[PartScore]:
        floats = {row["output"] for row in self.outputs if row["sqnr_db"] is not None}
        return sorted((p for p in self.parts if p.output in floats), key=lambda p: -p.noise)

    @property
    def merit(self) -> tuple[float, float]:
        """Higher is better. Pieces count alike. Agreement decides where no output is a float."""
        if self.language:
            return decibels(self.language.kl) or 0, self.top1 or 0
        pieces = defaultdict(list)
        for part in self._of_floats():
            if part.part.startswith("piece "):
                pieces[part.output].append(part.noise)
        if not pieces:
            return self.sqnr_db or 0, self.top1 or 0
        wholes = (part for part in self._of_floats() if part.part == "whole")
        noise = np.mean([np.mean(pieces.get(part.output, [part.noise])) for part in wholes])
        return decibels(float(noise)) or 0, self.top1 or 0

    def __str__(self) -> str:
        forms = {"SQNR {:.1f} dB": self.sqnr_db, "cosine {:.4f}": self.cosine}
        forms["top-1 agreement {:.1%}"] = self.top1
        forms["selected rows match {:.1%}"] = self.rows_match
        words = [form.format(x) for form, x in forms.items() if x is not None]
        words[:0] = [str(self.language)] if self.language else []
        return ", ".join([*words, *([str(self.metric)] if self.metric else [])]) or "no signal"

    def to_dict(self) -> dict[str, Any]:
        parts = [
            {
                "output": p.output,
                "part": p.part,
                "sqnr_db": p.sqnr_db,
                "ruined": p.ruined,
                "fault": p.fault,
            }
            for p in self.parts
            if p.part != DIVERGENCE
        ]
        names = ("name", "float_model", "quantized", "drop")
        metric = {name: getattr(self.metric, name) for name in names} if self.metric else None
        return {**self.row(), "outputs": list(self.outputs), "parts": parts, "metric": metric}

    def row(self) -> Row:
        language = self.language._asdict() if self.language else {}
        return {**language, "sqnr_db": self.sqnr_db, "cosine": self.cosine, "top1": self.top1}


def decibels(ratio: float | None) -> float | None:
    with np.errstate(divide="ignore"):
        return None if ratio is None or np.isnan(ratio) else float(-10 * np.log10(ratio))
