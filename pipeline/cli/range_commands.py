"""Commands that turn runs into ranges."""

from __future__ import annotations

from collections import Counter
from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_line
from calispan.tasks.methods import METHODS
from calispan.tasks.schemes import DTYPES
from calispan.tasks.support.errors import log, plural


@click.command()
@click.argument("runs")
@options.model_option()
@click.option(
    "--method",
    type=options.choice(*METHODS),
    default="minmax",
    help="percentile is over per-run extremes, not over all values.  [default: minmax]",
)
@options.method_options
@click.option("--dtype", type=options.choice(*DTYPES), help="For mse and entropy.  [default: int8]")
@click.option(
    "--symmetric/--asymmetric", default=None, help="Likewise.  [default: symmetric for int16]"
)
@options.exclude_option
@options.list_option("--exclude-runs", "Leave runs out by their place, where samples repeat.")
@click.option(
    "--to",
    type=options.choice("json", "model", "onnxruntime", "ai-edge-quantizer"),
    help="The output's format.  [default: model for .circle and .tflite, else json]",
)
@options.output_option("Where to write them. Without it, a table is printed.", required=False)
@click.option(
    "--float-model", metavar="FILE", help="Also write the model, made ready for that quantizer."
)
@options.overwrite_option
def ranges(
    runs: str,
    model: str | None,
    to: str | None,
    float_model: str | None,
    output: str | None,
    overwrite: bool,
    **others: Any,
) -> None:
    """Estimate one range per tensor from recorded runs."""
    if (to or float_model) and not output:
        raise click.UsageError("--to and --float-model write files, so they need -o.")
    loaded = None if model is None else calispan.load_model(model)
    found = calispan.estimate_ranges(runs, loaded, **others)
    if found.method == "percentile":
        log.info("These percentiles are over each run's extremes, as in ONE, not over all values.")
    if output:
        calispan.export_ranges(
            found, output, loaded, to=to, float_model=float_model, overwrite=overwrite
        )
        print_line(
            f"Wrote the {found.method} ranges of {plural(len(found), 'tensor')} to {output}."
        )
    else:
        click.echo(str(found))
    flags = Counter(filter(None, found.flags))
    if flags:
        counts = ", ".join(f"{count} {flag}" for flag, count in flags.items())
        log.info(f"Ranges that will quantize badly: {counts}. --set NAME=MIN,MAX corrects one.")


COMMANDS = (ranges,)
