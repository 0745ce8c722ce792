"""The diagnostics in plain words."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from calispan.tasks.core.errors import listing, plural
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.tensors import Tensor
from calispan.tasks.core.text_table import Row
from calispan.tasks.diagnostics.convergence import ENOUGH_RUNS, MARGIN, Convergence
from calispan.tasks.diagnostics.drift import FEWEST_TO_TEST
from calispan.tasks.diagnostics.outliers import FEWEST_RUNS, Outliers
from calispan.tasks.diagnostics.risk import RISKY_SAMPLE_BITS, Risk

Level = Literal["problem", "note", "fine"]
_MOST_IN_A_COMMAND, _LONGEST_NAME = 50, 60
_HARMLESS = ("constant", "mask")
_FLAG_ADVICE = {
    "non-finite": "NaN or infinity appears in {}. Check those samples, or correct with --set.",
    "absurdly wide": "No 8-bit scale can cover {}. Keep those in float, as quantize does.",
    "mask": "The mask value -FLT_MAX appears in {}. Keep those in float, as quantize does.",
    "unobserved": "No run has a value for {}. A quantizer may need one from --set.",
    "dead": "Every value is zero in {}. Unless that is an unused mask, check the data.",
    "constant": "There is only one value in {}. That is harmless if it is meant to be so.",
}


class Finding(NamedTuple):
    level: Level
    topic: str
    headline: str
    detail: str


def about_outliers(outliers: Outliers, runs: Runs) -> Finding:
    if len(runs) < FEWEST_RUNS:
        detail = f"That takes at least {FEWEST_RUNS} runs."
        return Finding("note", "outliers", "Too few runs to find outliers.", detail)
    rows = outliers.rows
    if not rows:
        detail = "No sample stretches the ranges far beyond what the others need."
        return Finding("fine", "outliers", "No outlier samples.", detail)
    named = (f"{r['sample']} ({r['file']})" if r["file"] else r["sample"] for r in rows)
    noun, them = ("samples", "them") if rows[1:] else ("sample", "it")
    parts = [f"Check the scaling and preprocessing of {noun} {listing(named)}."]
    if faint := sum(row["problem"] == "faint input" for row in rows):
        parts.append(f"The input is far fainter than usual in {plural(faint, 'sample')}.")
    if infinite := sum(row["times_wider"] == np.inf for row in rows):
        parts.append(f"A range is made infinite by {plural(infinite, 'sample')}.")
    if outliers.gains.max() >= 0.05:
        best = runs.tensors[int(outliers.gains.argmax())]
        parts.append(
            f"Leaving {them} out wins back {outliers.gains.mean():.1f} bits on average, and "
            f"{outliers.gains.max():.1f} in {_name(best)}."
        )
    if len(rows) <= _MOST_IN_A_COMMAND:
        samples = ",".join(map(str, sorted(row["sample"] for row in rows)))
        parts.append(
            f"To leave {them} out, give --exclude {samples} to ranges, record or quantize."
        )
    else:
        parts.append("The diagnose command lists them all with --json.")
    level: Level = "note" if faint == len(rows) else "problem"  # Those stretch nothing.
    return Finding(level, "outliers", f"{plural(len(rows), 'outlier sample')}.", " ".join(parts))


def about_tensors(risk: Risk) -> Iterator[Finding]:
    tensors, lost, is_risky = risk.whole.tensors, risk.bits_lost, risk.risky
    risky = [column for column in risk.ranking if is_risky[column]]
    if risky:
        by_samples = (risk.sample_bits >= RISKY_SAMPLE_BITS).any()
        worst = listing((f"{_name(tensors[c])} ({lost[c]:.1f} bits)" for c in risky), 3)
        cause = "a few samples" if by_samples else "a few values within the samples"
        method = "percentile" if by_samples else "mse"
        yield Finding(
            "problem" if by_samples else "note",
            "tensors",
            f"{len(risky):,} of {plural(len(tensors), 'tensor')} at risk.",
            f"Under min/max, {cause} use up much of the 8 bits in {worst}. --method {method} "
            "clips such extremes, and the quantize command measures whether that pays.",
        )
    elif risk.whole.runs >= FEWEST_RUNS and not np.isnan(lost).all():
        detail = f"Rare extremes cost at most {np.nanmax(lost):.1f} of a tensor's 8 bits."
        yield Finding("fine", "tensors", "No tensor loses much to rare extremes.", detail)
    for flag, advice in _FLAG_ADVICE.items():
        columns = [column for column, found in enumerate(risk.flags) if found == flag]
        names = [_name(tensors[column]) for column in columns]
        if flag == "non-finite":
            firsts = (risk.culprits[column] for column in columns)
            names = [f"{n} (first at sample {i})" for n, i in zip(names, firsts, strict=True)]
        if columns:
            headline = f"{plural(len(columns), f'{flag} tensor')}."
            level: Level = "note" if flag in _HARMLESS else "problem"
            yield Finding(level, "tensors", headline, advice.format(listing(names, 3)))


def about_convergence(found: Convergence, outliers: int) -> Finding:
    parts = ["The outliers are set aside here."] if outliers else []
    if found.growth is not None:
        parts.append(
            f"The last doubling of the data widened 9 in 10 ranges by at most {found.growth:.0%}. "
            f"Of held-out runs, {found.clipped:.1%} would clip in some tensor, and "
            f"{found.clipped_badly:.1%} by more than {MARGIN:.0%} of its range."
        )
    if found.verdict == "enough":
        return Finding("fine", "convergence", "There is enough data.", " ".join(parts))
    if found.runs < ENOUGH_RUNS:
        parts.append(f"Rare extremes take at least {ENOUGH_RUNS} runs to show, not {found.runs}.")
    else:
        parts.append("If twice the data does not settle them, clip: the tails are heavy.")
    return Finding("note", "convergence", "More data would help.", " ".join(parts))


def about_drift(rows: Sequence[Row], other: str, fewest_runs: int) -> Finding:
    drifted = [row for row in rows if row["drifted"]]
    if not drifted and fewest_runs < FEWEST_TO_TEST:
        detail = f"That takes {FEWEST_TO_TEST} on each side, and one side has {fewest_runs}."
        return Finding("note", "drift", "Too few runs to rule out drift.", detail)
    if not drifted:
        detail = f"No tensor differs from {other} by enough to matter and by more than chance."
        return Finding("fine", "drift", "No drift.", detail)
    names = listing((_brief(row["name"], row["key"]) for row in drifted), 3)
    clipped = max(row["clipped"] for row in drifted)
    effect = "They fit within these ranges, but fill them differently."
    if clipped >= 0.005:
        effect = f"Up to {clipped:.0%} of them would clip badly under these ranges."
    return Finding(
        "problem",
        "drift",
        f"Drift in {len(drifted):,} of {plural(len(rows), 'tensor')}.",
        f"The runs of {other} differ most in {names}. {effect} "
        "Calibrate on data like that which the model will meet.",
    )


def _name(tensor: Tensor) -> str:
    return _brief(tensor.name, str(tensor.key))


def _brief(name: str, key: str) -> str:
    """In a sentence, a key reads better than the long name of fused operators."""
    return name if 0 < len(name) <= _LONGEST_NAME else key
