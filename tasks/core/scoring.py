"""From each sample's errors to `Scores`, and from several of those to one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.divergence import LanguageScores, TokenSums
from calispan.tasks.core.scores import DIVERGENCE, Measure, PartScore, Scores, decibels
from calispan.tasks.graph.parts import Parts
from calispan.tasks.support.errors import plural
from calispan.tasks.support.text_table import Row

_FEWEST_AGREEING = 0.5
_HUGE = 16
"""A sample whose output has this many times the median power counts only as much as the median."""
_DB_PER_LOG = 10 / math.log(10)
_CHANCE_OF_LUCK = 0.01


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
        ratios[i] = noise_ratios(errors[:, [i], :2] * weights[:, None, None])[0]
        agreement, weighed = _mean(errors[:, i, 3]), sums[i] * (not counts)
        weighed[..., :3] *= weights[:, None, None]
        own = list(_part_scores(layout, np.nan_to_num(weighed, posinf=np.inf), errors[:, i]))
        worst = max(own, key=lambda part: part.noise) if len(own) > 1 else None
        parts += own
        outputs.append(
            {
                "output": layout.output,
                "sqnr_db": decibels(ratios[i]),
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
    return Scores(decibels(_mean(ratios)), cosine, top1, tuple(outputs), tuple(parts), metric)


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


def noise_ratios(errors: NDArray[np.float64]) -> NDArray[np.float64]:
    signal, noise = errors[..., :2].sum(axis=0).T
    return np.asarray(noise / np.where(signal > 0, signal, np.nan))


def _mean(values: NDArray[np.float64]) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None
