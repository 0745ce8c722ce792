"""What a report says first about a quantized model. Each finding ends in a command that helps."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from calispan.pipeline.report.account import SLOWER, Account
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import POOR_KL, POOR_OUTPUT_DB
from calispan.tasks.diagnostics.commands import choosing, command_line, new_name
from calispan.tasks.diagnostics.findings import Finding, finding, tensor_name
from calispan.tasks.support.errors import listing, plural
from calispan.tasks.targets import choose_target, faster_flags
from calispan.tasks.targets.target import Target

_LEAST_GAIN_DB, _NEXT_STEP_DB = 0.5, 3
_SEARCHES = "This looks for the fewest layers to give more precision:"


def findings(account: Account, home: Path) -> Iterator[Finding]:
    yield _about_outputs(account, home)
    yield from _about_layers(account, home)
    yield _about_cost(account, home)


def _about_outputs(account: Account, home: Path) -> Finding:
    scores = account.scores
    measured = f"On {plural(len(account.dataset), account.kind_of_sample)}: {scores}."
    poor = Goal().shortfalls(scores)
    faults = {"is ruined": scores.ruined, "falls short": account.shortfalls, "is poor": poor}
    if not (verdict := next((words for words, found in faults.items() if found), "")):
        return finding("fine", "outputs", "No output is ruined or poor.", measured, account.check)
    about = partial(finding, "problem", "outputs", f"The model {verdict}.", measured)
    why = f"At worst, {listing(faults[verdict], 3)}."
    if not _can_be_finer(account):
        return about(why)
    bar = (
        ("--max-kl", str(POOR_KL / 2))
        if scores.language
        else ("--min-sqnr", str(POOR_OUTPUT_DB + 5))
    )
    return about(why, _SEARCHES, command=_again(account, home, *bar))


def _about_layers(account: Account, home: Path) -> Iterator[Finding]:
    about, blame, target = partial(finding, "note", "depth"), account.blame, account.target
    if blame and target and (gain := blame[-1]["gain_db"]) >= _LEAST_GAIN_DB:
        flag, finer = (
            ("--keep-float", "float") if target.allows_float else ("--keep-int16", "16 bits")
        )
        flags = (x for row in blame for name in (row["name"], *row["with"]) for x in (flag, name))
        names = listing(f"{row['name']} ({row['op_type']})" for row in blame)
        yield about(
            "These layers cost most accuracy.",
            f"With {names} in {finer}, the model gained {gain:.1f} dB. This builds it so:",
            command=_again(account, home, *account.flags, *flags),
        )
    elif _can_be_finer(account) and math.isfinite(score := _worst_output(account)):
        names = listing(f"{tensor_name(row)} ({row['op_type']})" for row in account.culprits)
        said = (
            f"Most noise is added by {names}, though not all of it reaches an output."
            if names
            else ""
        )
        bar = "--min-sqnr", f"{score + _NEXT_STEP_DB:.0f}"
        if language := account.scores.language:
            bar = "--max-kl", f"{language.kl / 2:.2g}"
        yield about(
            "Where the error arises." if blame is None else "No few layers are to blame.",
            said if blame is None else "Each adds a little of the noise.",
            _SEARCHES,
            command=_again(account, home, *bar),
        )


def _about_cost(account: Account, home: Path) -> Finding:
    share = account.size / account.float_size
    said = [
        f"It has {account.size:,} bytes, {share:.0%} of the float model's,",
        f"and runs at {account.speed:.2f} times its speed on this machine.",
        account.size_note,
    ]
    if slowest := account.times[:3]:
        names = (
            f"{row['name']} ({row['kernel']}, {row['milliseconds']:.3g} ms)" for row in slowest
        )
        said.append(f"Most time goes to {listing(names)}.")
    target = account.target or choose_target(account.model)
    if account.speed >= SLOWER or not (flags := faster_flags(target)):
        is_for_here = target.is_here and target.allows_float
        advice = "" if is_for_here else "That says nothing about the hardware that it is for."
        return finding("fine", "cost", "Size and speed.", *said, advice)
    advice = "This one is as small, and as fast as float:"
    command = _command(account, home, "fast", *flags)
    return finding("note", "cost", "It is slower than float here.", *said, advice, command=command)


def _worst_output(account: Account) -> float:
    return min((x["sqnr_db"] for x in account.scores.outputs if x["sqnr_db"]), default=math.inf)


def _can_be_finer(account: Account) -> bool:
    if account.packing_flags:
        return account.packing_flags[1] == "4"
    return not account.target or bool(account.target.fallbacks)


def _again(account: Account, home: Path, *more: str) -> str:
    """For the same hardware."""
    flags, own = ["--io", account.io] if account.io else [], account.target
    if account.packing_flags:
        flags = list(account.packing_flags)
    elif own:
        usual, named = (choose_target(account.model, name=x) for x in (None, own.name))
        flags[:0] = [
            *["--target", own.name] * (own.name != usual.name),
            *["--dtype", own.scheme.dtype] * (_kind(own) != _kind(named)),
            *["--integer-only"] * own.integer_only,
        ]
    return _command(account, home, "mixed", *flags, *more)


def _kind(target: Target) -> object:
    return target.scheme.name, target.dynamic_products


def _command(account: Account, home: Path, kind: str, *flags: str) -> str:
    model = account.model
    signature = ["--signature", model.signature] if model.signature else []
    signature += ["--state", model.state] if model.state else []
    signature += model.feedback_flags
    return command_line(
        "quantize",
        *(account.dataset.arguments or ["<DATA>"]),
        *choosing(account.given_samples, account.dataset.source.count),
        *("--model", model.argument, *signature, *flags),
        *("-o", new_name(model.path.stem, f"{kind}.{model.format}", home)),
        home=home,
    )
