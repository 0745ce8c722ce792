"""A quantized model's account as a web page."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from calispan.pipeline.report import model_charts
from calispan.pipeline.report.account import SLOWER, Account
from calispan.pipeline.report.page import render
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import POOR_OUTPUT_DB
from calispan.tasks.diagnostics.commands import choosing, command_line, new_name
from calispan.tasks.diagnostics.findings import Finding, finding, tensor_name
from calispan.tasks.storage.sharing import relative, relative_names
from calispan.tasks.support.errors import listing, plural
from calispan.tasks.support.text_table import Row


def model_page(
    account: Account, home: Path, candidates: Sequence[Row] = (), io: Sequence[Row] = ()
) -> bytes:
    """`home` is the page's folder, from which its paths start."""
    charts = {
        "depth": [model_charts.depth(account)],
        "steps": [model_charts.steps(account)] if account.steps else [],
        "cost": [model_charts.cost(account)],
        "samples": [model_charts.samples(account)],
    }
    found = list(_findings(account, home))
    ordered = sorted(account.tensors, key=lambda row: not row["can_round"])
    tensors = [{key: x for key, x in row.items() if key != "can_round"} for row in ordered]
    return render(
        "model.html",
        charts,
        account=account,
        found=found,
        tensors=tensors,
        candidates=candidates,
        io=io,
        data_name=relative(account.dataset.source.label, home),
        worst_samples=[
            x | {"file": relative_names(x["file"], home)} for x in account.worst_samples
        ],
    )


def _findings(account: Account, home: Path) -> Iterator[Finding]:
    scores = account.scores
    measured = f"On {plural(len(account.dataset), account.kind_of_sample)}: {scores}."
    poor = Goal().shortfalls(scores)
    faults = {"is ruined": scores.ruined, "falls short": account.shortfalls, "is poor": poor}
    if verdict := next((words for words, found in faults.items() if found), ""):
        why = f"At worst, {listing(faults[verdict], 3)}."
        hopeless = not account.can_be_finer
        remedy = "" if hopeless else "This looks for the fewest layers to give more precision:"
        yield finding(
            "problem",
            "outputs",
            f"The model {verdict}.",
            measured,
            why,
            remedy,
            command="" if hopeless else _again(account, home),
        )
    else:
        yield finding("fine", "outputs", "No output is ruined or poor.", measured)
    if culprits := account.culprits:
        names = listing(f"{tensor_name(row)} ({row['op_type']})" for row in culprits)
        yield finding(
            "note", "depth", "Where the error arises.", f"Most noise is added by {names}."
        )
    share = account.size / account.float_size
    size = f"It has {account.size:,} bytes, {share:.0%} of the float model's,"
    speed = f"and runs at {account.speed:.2f} times its speed on this machine."
    speed = f"{speed} {account.size_note}".strip()
    if account.speed < SLOWER:
        advice = "Time it on the hardware that it is for."
        yield finding("note", "cost", "It is slower than float here.", size, speed, advice)
    else:
        yield finding(
            "fine" if account.size < account.float_size else "note",
            "cost",
            "Size and speed.",
            size,
            speed,
        )


def _again(account: Account, home: Path) -> str:
    model = account.model
    signature = ["--signature", model.signature] if model.signature else []
    signature += ["--state", model.state] if model.state else []
    return command_line(
        "quantize",
        *(account.dataset.arguments or ["<DATA>"]),
        *choosing(account.given_samples, account.dataset.source.count),
        *("--model", str(model.path.absolute()), *signature),
        *account.target_flags,
        *("--min-sqnr", str(POOR_OUTPUT_DB + 5)),
        *("-o", new_name(model.path.stem, f"mixed.{model.format}", home)),
        home=home,
    )
