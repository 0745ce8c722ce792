"""What was found about the tensors: those at risk, odd ones, and wide channels."""

from collections.abc import Iterator, Sequence

import numpy as np

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.commands import Commands
from calispan.tasks.diagnostics.findings import Finding, finding, tensor_name
from calispan.tasks.diagnostics.minority import FEWEST_RUNS
from calispan.tasks.diagnostics.outliers import Outliers
from calispan.tasks.diagnostics.risk import RISKY_SAMPLE_BITS, UNREACHED, WEIGHTS, Risk
from calispan.tasks.diagnostics.sample_names import datasets_of, sample_name
from calispan.tasks.support.errors import listing, plural
from calispan.tasks.support.text_table import Row

_MANY_DEAD = 0.1
_FLAG_ADVICE = {
    "non-finite": "NaN or infinity appears in {}.",
    "unobserved": "No run has a value for {}. A quantizer may need a range from --set.",
    "dead": "Every value is zero in {}. That is harmless in an unused mask, a state or a bias.",
    "absurdly wide": "No 8-bit scale can cover {}. Keep those in float, as quantize does.",
    "mask": "An attention mask's value appears in {}. Keep those in float, as quantize does.",
    "constant": "There is only one value in {}. That is harmless if it is meant to be so.",
    UNREACHED: "No sample took the branch or loop that holds {}. It stays in float.",
}


def about_risk(
    risk: Risk, outliers: Outliers, serious: bool, commands: Commands
) -> Iterator[Finding]:
    """`serious` says that the outliers are a problem, so that the tensors cannot be called fine."""
    tensors, lost, is_risky = risk.whole.tensors, risk.bits_lost, risk.risky
    risky = [column for column in risk.ranking if is_risky[column]]
    judged = sum(flag != WEIGHTS for flag in risk.flags)
    if risky:
        worst = listing((f"{tensor_name(tensors[c].row())} ({lost[c]:.1f} bits)" for c in risky), 3)
        headline = f"{len(risky):,} of {plural(judged, 'tensor')} at risk."
        if serious and outliers.gains[risky].max() >= RISKY_SAMPLE_BITS / 2:
            cause = f"Under min/max, the outliers use up much of the 8 bits in {worst}."
            command = commands.without(outliers.places)
            yield finding(
                "problem", "tensors", headline, cause, "This leaves them out:", command=command
            )
            return
        by_samples = (risk.sample_bits >= RISKY_SAMPLE_BITS).any()
        cause = "a few samples" if by_samples else "a few values within the samples"
        yield finding(
            "note",
            "tensors",
            headline,
            f"Under min/max, {cause} use up much of the 8 bits in {worst}.",
            "quantize measures whether clipping them pays:",
            command=commands.quantize(),
        )
    elif risk.whole.runs >= FEWEST_RUNS and not np.isnan(lost).all():
        detail = f"Rare extremes cost at most {np.nanmax(lost):.1f} of a tensor's 8 bits."
        if serious:
            headline = "Deal with the outliers before judging the tensors."
            yield finding("note", "tensors", headline, detail)
        else:
            yield finding("fine", "tensors", "No tensor loses much to rare extremes.", detail)


def about_flags(risk: Risk, runs: Runs, commands: Commands) -> Iterator[Finding]:
    several = bool(datasets_of(runs)[1:])
    for flag, advice in _FLAG_ADVICE.items():
        columns = [column for column, found in enumerate(risk.flags) if found == flag]
        if not columns:
            continue
        names = [tensor_name(runs.tensors[column].row()) for column in columns]
        remedy, command = "", ""
        if flag == "non-finite":
            firsts = [risk.culprits[column] or {} for column in columns]
            places = (sample_name(first, several) for first in firsts)
            names = [f"{n} (first at sample {i})" for n, i in zip(names, places, strict=True)]
            if risk.nonfinite_runs.mean() < 0.5:
                spoilt = np.flatnonzero(risk.nonfinite_runs)
                remedy = f"This leaves out the {plural(len(spoilt), 'sample')} concerned:"
                command = commands.without(spoilt)
            else:
                remedy, command = "This shows where it starts:", commands.dump(firsts[0]["place"])
        elif flag == "unobserved" or (flag == "dead" and _many_dead(risk, runs, columns)):
            remedy, command = "This shows what one sample gives:", commands.dump(0)
        elif flag in ("dead", "constant") and not runs.named:
            remedy = "With --model, weights are told from activations."
        headline = plural(len(columns), f"{flag} tensor")
        text = advice.format(listing(names, 3))
        yield finding(
            "problem" if command else "note",
            "tensors",
            f"{headline}.",
            text,
            remedy,
            command=command,
        )


def _many_dead(risk: Risk, runs: Runs, dead: Sequence[int]) -> bool:
    """A few are usual in a large model. Without names, they cannot be told from zero biases."""
    judged = [column for column, flag in enumerate(risk.flags) if flag != WEIGHTS]
    inputs = [column for column in judged if runs.tensors[column].key.kind == "input"]
    if inputs and set(inputs) <= set(dead):
        return True
    return judged[-1] in dead or (runs.named and len(dead) >= _MANY_DEAD * len(judged))


def about_channels(rows: Sequence[Row], commands: Commands) -> Finding:
    if not rows:
        detail = "In no tensor do a few channels set the scale for all."
        return finding("fine", "channels", "No channel is far wider than the rest.", detail)
    named = (
        f"{tensor_name(row)} (channel{'s' * bool(row['wide_channels'][1:])} "
        f"{listing(row['wide_channels'], 3)}: up to {row['times_wider']:.0f} times the median)"
        for row in rows
    )
    return finding(
        "note",
        "channels",
        f"A few channels are far wider than the rest in {plural(len(rows), 'tensor')}.",
        f"A tensor has one scale, so the other channels get few steps in {listing(named, 3)}.",
        "Clipping cannot cure that. quantize evens the channels out, where that measures better:",
        command=commands.quantize(),
    )
