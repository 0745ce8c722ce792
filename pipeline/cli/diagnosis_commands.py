"""Commands that explain recorded runs."""

from __future__ import annotations

from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_json, print_line, print_table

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
    """Find risky tensors and outlier samples, and say if there is enough data."""
    found = calispan.diagnose(**others)
    if as_json:
        print_json(found.to_dict())
        return
    click.echo(str(found))
    tables = {
        "Outlier samples (bits gained is the mean over tensors, down to that row)": found.outliers,
        "Tensors, by the bits that rare extremes cost them": found.tensors,
        "Drift": [row for row in found.drift or () if row["drifted"]],
    }
    for title, rows in tables.items():
        if rows:
            click.echo(f"\n{title}:")
            print_table(rows[:top], digits=3)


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
