"""Commands that explain recorded runs."""

from __future__ import annotations

from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_json, print_line, print_top
from calispan.tasks.support.errors import CheckFailedError

_reads_runs = options.combine(
    click.argument("runs"),
    options.model_option(),
    click.option("--against", metavar="OTHER_RUNS", help="Another recording, to check for drift."),
)


@click.command()
@_reads_runs
@options.top_option
@options.json_option
def diagnose(top: int, as_json: bool, **others: Any) -> None:
    """Find risky tensors and outlier samples. A problem gives exit status 1."""
    found = calispan.diagnose(**others)
    problems = [finding.headline for finding in found.findings if finding.level == "problem"]
    if as_json:
        print_json(found.to_dict(), "failed" if problems else "ok")
    else:
        _print_diagnosis(found, top)
    if problems:
        raise CheckFailedError(f"{others['runs']}: {' '.join(problems)}")


def _print_diagnosis(found: calispan.Diagnosis, top: int) -> None:
    from calispan.pipeline.report.diagnosis import shown_rows

    click.echo(str(found))
    titles = {
        "outliers": "Outlier samples (bits gained is the mean over tensors, down to that row)",
        "tensors": "Tensors, by the bits that rare extremes cost them",
        "channels": "Tensors with a few wide channels",
        "drift": "Drift",
    }
    for name, rows in shown_rows(found).items():
        if rows:
            click.echo(f"\n{titles[name]}:")
            print_top(rows, top, digits=3)


@click.command()
@_reads_runs
@options.output_option("An .html file that needs no network.")
@options.overwrite_option
def report(**others: Any) -> None:
    """Write the diagnosis, with plots, as one web page."""
    found = calispan.report(**others)
    headlines = " ".join(finding.headline for finding in found.findings)
    print_line(f"Wrote {others['output']}. {headlines}")


COMMANDS = (diagnose, report)
