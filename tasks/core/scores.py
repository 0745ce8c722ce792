"""Scores: how close a quantized model comes to its float model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.divergence import LanguageScores, TokenSums
from calispan.tasks.graph import Graph
from calispan.tasks.graph.parts import Parts
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import plural
from calispan.tasks.support.text_table import Row

RUINED_DB, POOR_OUTPUT_DB, POOR_PART_DB = 6, 15, 10
# Plain rounding to 4 bits costs a small language model about 0.25.
POOR_KL, _RUINED_KL = 0.5, 1.5
DIVERGENCE = "KL divergence"
"""The part of a language model's logits whose `noise` is that. It adds up as noise does."""
_FEWEST_AGREEING = 0.5
_HUGE = 16
"""A sample whose output has this many times the median power counts only as much as the median."""
_DB_PER_LOG = 10 / math.log(10)
_CHANCE_OF_LUCK = 0.01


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
        return _decibels(self.noise) or 0.0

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


def measure(
    name: str, exact: NDArray[np.float64], found: NDArray[np.float64], chance: NDArray[np.float64]
) -> Measure:
    """Each has a value for every sample. `chance` is what a model that knew nothing would get."""
    count, binary, flaw = len(exact), bool(np.isin([exact, found], (0, 1)).all()), ""
    luck = float(chance.mean())  # NaN if it was not asked for.
    if (exact == exact[0]).all() and (found == exact[0]).all() and luck >= exact[0]:
        flaw = f"{name} is {exact[0]:g} for every sample, whatever the model gives"
    elif binary and 0 <= luck <= 1 and _binomial_tail(exact.sum(), count, luck) > _CHANCE_OF_LUCK:
        flaw = (
            f"the float model's {name} of {exact.mean():.3g} on {plural(count, 'sample')} is no "
            f"better than chance, which gives {luck:.3g}"
        )
    error = float(np.std(exact - found) / math.sqrt(count))
    return Measure(name, float(exact.mean()), float(found.mean()), error, binary, flaw)


def _binomial_tail(least: float, count: int, share: float) -> float:
    from scipy.special import bdtrc

    return float(bdtrc(int(least) - 1, count, share)) if least else 1.0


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
            return _decibels(self.language.kl) or 0, self.top1 or 0
        pieces = defaultdict(list)
        for part in self._of_floats():
            if part.part.startswith("piece "):
                pieces[part.output].append(part.noise)
        if not pieces:
            return self.sqnr_db or 0, self.top1 or 0
        wholes = (part for part in self._of_floats() if part.part == "whole")
        noise = np.mean([np.mean(pieces.get(part.output, [part.noise])) for part in wholes])
        return _decibels(float(noise)) or 0, self.top1 or 0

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


def score(
    errors: NDArray[np.float64],
    sums: Sequence[NDArray[np.float64]],
    layouts: Sequence[Parts],
    metric: Measure | None,
) -> Scores:
    """`errors` is samples by outputs by `Difference`.

    `sums` has, for each output, samples by parts by (signal, noise, values, whether it exists).
    """
    errors, ratios, parts = errors.copy(), np.full(len(layouts), np.nan), []
    outputs: list[Row] = []
    for i, layout in enumerate(layouts):
        weights = np.ones(len(errors)) if layout.bounded else _alike(errors[:, i, 0])
        counts = layout.may_be_whole and _holds_counts(errors[:, i])
        if counts:
            errors[:, i, 3], errors[:, i, :3] = errors[:, i, 6], np.nan
        ratios[i] = _noise_ratios(errors[:, [i], :2] * weights[:, None, None])[0]
        agreement, weighed = _mean(errors[:, i, 3]), sums[i] * (not counts)
        weighed[..., :3] *= weights[:, None, None]
        own = list(_part_scores(layout, np.nan_to_num(weighed, posinf=np.inf), errors[:, i]))
        worst = max(own, key=lambda part: part.noise) if len(own) > 1 else None
        parts += own
        outputs.append(
            {
                "output": layout.output,
                "sqnr_db": _decibels(ratios[i]),
                "cosine": _mean(errors[:, i, 2]),
                "top1": agreement,
                "worst_part": worst.part if worst else "",
                "worst_part_db": worst.sqnr_db if worst else None,
            }
        )
    reordered = [bool(x.selection and x.selection.reorders) for x in layouts]
    for row, matched in zip(outputs, reordered, strict=True) if any(reordered) else ():
        row |= {"top1": None, "rows_match": row["top1"]} if matched else {"rows_match": None}
    return replace(_over_outputs(outputs, ratios, parts, metric), by_sample=_by_sample(errors))


def with_language(scores: Scores, output: str, sums: NDArray[np.float64]) -> Scores:
    """With that output judged by its KL divergence. `sums` is samples by `TokenSums`."""
    each, total = TokenSums(*sums.T), TokenSums(*sums.sum(axis=0))
    found, top1 = LanguageScores.of(total), float(total.agreeing / max(1, total.tokens))
    with np.errstate(all="ignore"):
        shares = np.divide(each.divergence, total.divergence) - np.divide(each.tokens, total.tokens)
    error = float(_DB_PER_LOG * np.nan_to_num(np.linalg.norm(shares)))
    (whole, *_) = (x for x in scores.parts if x.output == output)
    parts = (
        whole._replace(advisory=True),
        PartScore(output, DIVERGENCE, found.kl, "", error, float(total.tokens)),
        *(x for x in scores.parts if x.output != output),
    )
    own = {"top1": top1, "worst_part": "", "worst_part_db": None}
    outputs = tuple(row | own if row["output"] == output else row for row in scores.outputs)
    return replace(scores, top1=top1, outputs=outputs, parts=parts, language=found)


def _alike(signals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each sample's weight. Otherwise a few huge samples would hide the ruin of all others."""
    known = np.sort(signals[signals > 0])
    median = known[(len(known) - 1) // 2] if len(known) else np.inf
    return np.divide(median, signals, out=np.ones(len(signals)), where=signals > _HUGE * median)


def _holds_counts(errors: NDArray[np.float64]) -> bool:
    """Whole numbers that mostly change, but stay whole, are a rounded signal, as pixels are."""
    equal, stays_whole = errors[:, 6:8].T
    return not np.isnan(equal).any() and (equal.mean() >= _FEWEST_AGREEING or not stays_whole.all())


def _by_sample(errors: NDArray[np.float64]) -> NDArray[np.float64]:
    signal, noise, _, agreement = errors[..., :4].transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        ratios = np.where(signal > 0, noise / signal, 0).sum(axis=1) / (signal > 0).sum(axis=1)
        return np.column_stack([-10 * np.log10(ratios), np.fmin.reduce(agreement, axis=1)])


def joined(scores: Sequence[Scores]) -> Scores:
    """Those of a model's several entry points, as one. The metric is the first one's."""
    if len(scores) == 1:
        return scores[0]
    outputs = [row for each in scores for row in each.outputs]
    ratios = 10 ** (np.array([row["sqnr_db"] for row in outputs], float) / -10)
    parts = [part for each in scores for part in each.parts]
    whole = _over_outputs(outputs, ratios, parts, scores[0].metric)
    return replace(whole, language=scores[0].language, by_sample=scores[0].by_sample)


def _over_outputs(
    outputs: Sequence[Row], ratios: NDArray[Any], parts: Sequence[PartScore], metric: Measure | None
) -> Scores:
    cosine, top1 = (
        min((row[key] for row in outputs if row[key] is not None), default=None)
        for key in ("cosine", "top1")
    )
    return Scores(_decibels(_mean(ratios)), cosine, top1, tuple(outputs), tuple(parts), metric)


def _part_scores(
    layout: Parts, sums: NDArray[np.float64], errors: NDArray[np.float64]
) -> Iterator[PartScore]:
    signal, noise, count, _ = sums.sum(axis=0).T
    if errors[:, 4].any():
        yield PartScore(layout.output, "whole", np.inf, "has another shape")
        return
    if not count[0] and (agreement := _mean(errors[:, 3])) is not None:  # Classes or indices.
        fault = f"agrees only {agreement:.0%} of the time" if agreement < _FEWEST_AGREEING else ""
        part = PartScore(layout.output, "whole", (1 - agreement) / 2, fault, agreement=agreement)
        yield part._replace(selected=bool(layout.selection and layout.selection.sources))
    channels = sums[:, 1 + len(layout.pieces) :, 3]
    steady = (channels == channels[0]).all()  # An axis whose length varies holds no channels.
    with np.errstate(all="ignore"):  # The delta method, for the logarithm of a ratio of sums.
        shares = sums[..., 1] / noise - np.nan_to_num(sums[..., 0] / signal, nan=1 / len(sums))
        spread = _DB_PER_LOG * np.nan_to_num(np.sqrt((shares**2).sum(axis=0)))
    for i in np.flatnonzero(count[: None if steady else 1 + len(layout.pieces)]):
        # A part that is all zero is judged on the whole output's scale.
        power = signal[i] or signal[0] * count[i] / count[0]
        ratio = float(noise[i] / power if power else np.inf if noise[i] else 0)
        fault = "" if np.isfinite(noise[i]) else "is not finite"
        yield PartScore(
            layout.output, layout.labels[i], ratio, fault, float(spread[i]), float(power)
        )


def pooled(scores: Sequence[Scores]) -> Scores:
    """The parts of several models that were each scored on other samples, as those of one."""
    groups, parts = defaultdict(list), []
    for part in (part for each in scores for part in each.parts):
        groups[part[:2]].append(part)
    for own in groups.values():
        weights = np.array([part.signal for part in own])
        noise = float(
            np.average([x.noise for x in own], weights=weights if weights.all() else None)
        )
        if own[0].agreement is None:
            fault = max(part.fault for part in own)
            parts.append(own[0]._replace(noise=noise, fault=fault, error_db=0))
        else:
            parts.append(own[0]._replace(noise=noise, fault="", agreement=1 - 2 * noise))
    return replace(scores[0], parts=tuple(parts), metric=None)


def rank_tensors(errors: NDArray[np.float64], model: Model, graph: Graph) -> list[Row]:
    """Matched tensors, by how much noise each adds to what its operator was given.

    Ranking by SQNR alone would put the culprit behind every tensor that follows it.
    """
    # A sample that took another branch has NaN there, and counts for nothing.
    totals = _noise_ratios(np.where(np.isnan(errors), 0, errors))
    ratios = dict(zip((t.name for t in model.tensors), totals, strict=True))
    ratios = {name: ratio for name, ratio in ratios.items() if not np.isnan(ratio)}
    given: dict[str, float] = {}
    for node in graph.operators:
        worst = max((ratios.get(name, given.get(name, 0)) for name in node.inputs), default=0)
        given |= dict.fromkeys(node.outputs, worst)
    matched = [tensor for tensor in model.tensors if tensor.name in ratios]
    with np.errstate(invalid="ignore"):
        matched.sort(key=lambda t: np.nan_to_num(given.get(t.name, 0) - ratios[t.name]))
    return [
        {
            **tensor.row(),
            "sqnr_db": _decibels(ratios[tensor.name]),
            "inputs_sqnr_db": _decibels(given.get(tensor.name) or None),
        }
        for tensor in matched
    ]


def _noise_ratios(errors: NDArray[np.float64]) -> NDArray[np.float64]:
    signal, noise = errors[..., :2].sum(axis=0).T
    return np.asarray(noise / np.where(signal > 0, signal, np.nan))


def _mean(values: NDArray[np.float64]) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def _decibels(ratio: float | None) -> float | None:
    with np.errstate(divide="ignore"):
        return None if ratio is None or np.isnan(ratio) else float(-10 * np.log10(ratio))
