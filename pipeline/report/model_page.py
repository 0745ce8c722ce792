"""A quantized model's account as a web page."""

from collections.abc import Sequence
from pathlib import Path

from calispan.pipeline.report import model_charts
from calispan.pipeline.report.account import Account
from calispan.pipeline.report.model_findings import findings
from calispan.pipeline.report.page import render
from calispan.tasks.storage.sharing import relative, relative_names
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
    found = list(findings(account, home))
    ordered = sorted(account.tensors, key=lambda row: row["cut"] or not row["can_round"])
    tensors = [
        {key: x for key, x in row.items() if key not in ("can_round", "cut")} for row in ordered
    ]
    return render(
        "model.html",
        charts,
        account=account,
        found=found,
        tensors=tensors,
        candidates=candidates,
        io=io,
        blame=[{x: row[x] for x in ("name", "op_type", "gain_db")} for row in account.blame or ()],
        data_name=relative(account.dataset.source.label, home),
        worst_samples=[
            x | {"file": relative_names(x["file"], home)} for x in account.worst_samples
        ],
    )
