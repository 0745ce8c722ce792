"""Commands that make and measure quantized models."""

from __future__ import annotations

from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_json, print_line, print_table
from calispan.tasks.core.errors import plural
from calispan.tasks.methods import METHODS


@click.command()
@options.reads_data(model_required=True)
@options.output_option("The quantized model, in the float model's format.")
@click.option(
    "--method",
    type=options.choice("auto", *METHODS),
    default="auto",
    help="auto tries them all, and keeps the best on held-out samples.  [default: auto]",
)
@click.option(
    "--dtype",
    type=options.choice("int8", "int16"),
    default="int8",
    help="The activations' type. Weights are int8.  [default: int8]",
)
@click.option(
    "--weight-bits",
    type=click.IntRange(7, 8),
    metavar="7|8",
    help="8 can overflow on x86 without VNNI.  [default: 7 for ONNX with int8, else 8]",
)
@options.method_options
@options.runs_option("Keep the recordings there, to resume from and to try again with.")
@options.parallel_options
@options.overwrite_option
def quantize(dataset: calispan.Dataset, model: calispan.Model, output: str, **others: Any) -> None:
    """Calibrate, quantize and measure the error."""
    result = calispan.quantize(dataset, model, output, progress=True, **others)
    kind = "held-out sample" if result.held_out else "calibration sample"
    print_line(f"Against the float model, on {plural(len(result.scored_samples), kind)}:")
    print_table(result.rows())
    if len(result.scores.outputs) > 1:
        click.echo()
        print_table(result.scores.outputs)
    print_line(f"Wrote {output}, calibrated by {result.method}: {result.scores}.")


@click.command()
@options.reads_data(model_required=True)
@click.option("--quantized", required=True, metavar="FILE", help="The model to score.")
@options.top_option
@options.runs_option("Keep the measurements there, to resume from.")
@options.parallel_options
@options.json_option
def compare(
    dataset: calispan.Dataset,
    model: calispan.Model,
    quantized: str,
    top: int,
    as_json: bool,
    **others: Any,
) -> None:
    """Score a quantized model, and rank the tensors that lose most."""
    result = calispan.compare(dataset, model, quantized, progress=True, **others)
    if as_json:
        print_json({"samples": result.samples, **vars(result.scores), "tensors": result.tensors})
        return
    print_line(f"On {plural(result.samples, 'sample')}: {result.scores}.")
    print_table(result.scores.outputs)
    click.echo()
    print_line(f"{len(result.tensors)} of {plural(len(model.tensors), 'tensor')} match by name.")
    if result.tensors:
        print_line("These add the most noise to what their operator was given:")
        print_table(result.tensors[:top])


COMMANDS = (quantize, compare)
