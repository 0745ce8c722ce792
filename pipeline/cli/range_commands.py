"""Commands that turn runs into ranges."""

from __future__ import annotations

from collections import Counter
from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_line
from calispan.tasks.errors import log, plural


def _corrections(context: Any, option: Any, texts: list[str]) -> dict[str, tuple[float, float]]:
    corrections = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
        values = options.numbers(context, option, ends) or []
        if not name or len(values) != 2:
            raise click.BadParameter(f"'{text}' is not NAME=MIN,MAX.")
        corrections[name.strip()] = (values[0], values[1])
    return corrections


@click.command()
@click.argument("runs")
@options.model_option()
@click.option(
    "--method",
    type=options.choice(*options.METHODS),
    default="minmax",
    help="percentile is over per-run extremes, not over all values.  [default: minmax]",
)
@click.option("--min-percentile", type=float, metavar="P", help="[default: 1]")
@click.option("--max-percentile", type=float, metavar="P", help="[default: 99]")
@click.option("--moving-avg-batch", type=int, metavar="N", help="[default: 16]")
@click.option("--moving-avg-const", type=float, metavar="C", help="[default: 0.1]")
@click.option(
    "--set",
    "corrections",
    multiple=True,
    callback=_corrections,
    metavar="NAME=MIN,MAX",
    help="Correct one tensor's range. Repeatable.",
)
@click.option(
    "--to",
    type=options.choice("json", "model", "onnxruntime", "ai-edge-quantizer"),
    help="The output's format.  [default: model for .circle and .tflite, else json]",
)
@options.output_option("Where to write them. Without it, a table is printed.", required=False)
@options.overwrite_option
def ranges(
    runs: str, model: str | None, to: str | None, output: str | None, overwrite: bool, **others: Any
) -> None:
    """Estimate one range per tensor from recorded runs."""
    loaded = None if model is None else calispan.load_model(model)
    found = calispan.estimate_ranges(runs, loaded, **others)
    if found.method == "percentile":
        log.info("These percentiles are over each run's extremes, as in ONE, not over all values.")
    if output:
        calispan.export_ranges(found, output, loaded, to=to, overwrite=overwrite)
        print_line(
            f"Wrote the {found.method} ranges of {plural(len(found), 'tensor')} to {output}."
        )
    else:
        click.echo(str(found))
        if to:
            log.info("Nothing was written: --to needs -o.")
    flags = Counter(filter(None, found.flags))
    if flags:
        counts = ", ".join(f"{count} {flag}" for flag, count in flags.items())
        log.info(f"Ranges that will quantize badly: {counts}. --set NAME=MIN,MAX corrects one.")


COMMANDS = (ranges,)
