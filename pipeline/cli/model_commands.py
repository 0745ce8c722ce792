"""Commands that make and measure quantized models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_json, print_line, print_table, print_top
from calispan.tasks.methods import METHODS
from calispan.tasks.metrics import METRICS
from calispan.tasks.schemes import DTYPES, HYBRIDS, IO_TYPES, TARGET_NAMES
from calispan.tasks.support.errors import CheckFailedError, listing, plural

_report_option = click.option(
    "--report", metavar="FILE.html", help="Also explain it in a web page."
)


def _target_option(words: str) -> options.Decorator:
    return click.option("--target", type=options.choice(*TARGET_NAMES), help=words)


def _goal_options(effect: str) -> options.Decorator:
    return options.combine(
        click.option("--min-sqnr", type=float, metavar="DB", help=f"For every output. {effect}"),
        click.option(
            "--max-kl",
            type=float,
            metavar="NATS",
            help="Likewise for a language model's KL divergence.  [default: 0.5]",
        ),
        click.option(
            "--labels",
            metavar="FILE",
            help="Each sample's class: a .npy, one a line, or an array of DATA.",
        ),
        click.option(
            "--max-drop",
            type=float,
            metavar="D",
            help="Likewise for the metric: 0.01 is one point.",
        ),
        click.option(
            "--metric",
            type=options.choice(*METRICS),
            metavar="NAME",
            help=f"What the labels measure: {', '.join(METRICS)}.  [default: accuracy]",
        ),
        click.option("--min-metric", type=float, metavar="M", help="The worst that it may be."),
    )


@click.command()
@click.argument("data", required=False)
@options.model_option(required=True)
@options.signature_option
@options.state_option
@click.option(
    "--signature-data",
    metavar="NAME=DATA",
    multiple=True,
    help="The data for one of the model's signatures. Repeatable.",
)
@options.data_options
@options.output_option("The quantized model, or a folder for it and its configuration.")
@click.option(
    "--method",
    type=options.choice("auto", *METHODS),
    default="auto",
    help="auto chooses one and tunes the model, judged on held-out samples.  [default: auto]",
)
@_target_option("What the model is for.  [default: cpu, litert or one, by its format]")
@click.option(
    "--dtype",
    type=options.choice(*DTYPES, *HYBRIDS),
    help="The activations' type. dynamic rounds them as it runs, and weights leaves them floats.  "
    "[default: the target's]",
)
@click.option(
    "--weight-bits",
    type=int,
    metavar="4|7|8",
    help="4 packs a transformer's weights in blocks. 8 can overflow on x86 without VNNI.  "
    "[default: 7 for ONNX with int8, else 8]",
)
@click.option(
    "--block-size", type=int, metavar="N", help="How many weights share a scale.  [default: 32]"
)
@click.option(
    "--max-size",
    metavar="SIZE",
    help="With 4 bits, such as 90MB. As many layers get 8 bits as fit into it.",
)
@options.method_options
@click.option(
    "--keep-float",
    metavar="PATTERN",
    multiple=True,
    help="Leave operators in float, by their output's name, a glob or their type. Repeatable.",
)
@click.option("--keep-int16", metavar="PATTERN", multiple=True, help="Likewise, in 16 bits.")
@click.option("--integer-only", is_flag=True, help="Leave no operator in float, or fail.")
@click.option(
    "--io",
    type=options.choice(*IO_TYPES),
    help="The type of a .tflite's or .circle's inputs and outputs.  [default: that of --dtype]",
)
@click.option(
    "--no-repair", "repair", flag_value=False, default=True, help="Write a poor model as it is."
)
@click.option(
    "--keep-outliers", is_flag=True, help="Go on with samples that stand apart, if they are real."
)
@_goal_options("Give the fewest layers more precision to reach this.")
@click.option("--recipe", metavar="FILE.json", help="Build from this recipe, with no search.")
@click.option("--save-recipe", metavar="FILE.json", help="Write every decision there.")
@click.option("--save-float", metavar="FILE", help="Also write the float model, as exported.")
@click.option(
    "--tuned-float", metavar="FILE", help="Also write the tuned float model, and its ranges."
)
@_report_option
@options.runs_option("Keep the recordings there, to resume from and to try again with.")
@options.parallel_options
@options.overwrite_option
@options.json_option
def quantize(
    data: str | None,
    model: str,
    signature: str | None,
    signature_data: Sequence[str],
    output: str,
    as_json: bool,
    **others: Any,
) -> None:
    """Calibrate, quantize, verify and, if need be, repair."""
    paths, described = (
        _data_by_signature(data, signature, signature_data),
        options.loaded_model(model, output),
    )
    settings = options.take_data_options(others)
    if feed_back := others.pop("feed_back"):
        if len(paths) > 1:
            raise click.UsageError("--feed-back is for one signature. Give data for only that.")
        described = calispan.load_model(described, signature=min(paths), feed_back=feed_back)
    entered = {x: calispan.load_model(described, signature=x, state=others["state"]) for x in paths}
    datasets = {x: options.opened_data(paths[x], entered[x], settings) for x in paths}
    result = calispan.quantize(datasets, described, output, progress=True, **others)
    if as_json:
        print_json({"output": output, **result.to_dict()})
        return
    print_line(f"Against the float model, on {result.candidates_scored_on}:")
    print_table(result.rows())
    _print_section("What each step gained:", result.steps)
    _print_section("By output:", result.scores.outputs)
    _print_section("Integer inputs and outputs:", result.io, digits=9)
    _print_exceptions(result.exceptions)
    shares = {"weights": result.integer_weights, "multiply-adds": result.integer_multiply_adds}
    integer = (
        f"{_percent(x)} of {noun}" if x is not None else f"no {noun} to count"
        for noun, x in shares.items()
        if x is not None or not result._account.packing_flags
    )
    click.echo()
    print_line(f"Integer: {' and '.join(integer)}.")
    print_line(
        f"Size: {result.size:,} bytes, {result.size / result.float_size:.0%} of the float model's."
    )
    if result.size_note:
        print_line(result.size_note)
    print_line(f"Speed: {result.speed:.2f} times the float model's, on one thread here.")
    print_line(f"Target: {result.check['target']}. {result.check['summary']}")
    kind = "held-out sample" if result.held_out else "calibration sample"
    print_line(f"The final score is from {plural(len(result.scored_samples), kind)}.")
    print_line(f"Wrote {output}, calibrated by {result.method}: {result.scores}.")


def _data_by_signature(
    data: str | None, signature: str | None, pairs: Sequence[str]
) -> dict[str, str]:
    if data is None and (signature or not pairs):
        raise click.UsageError("Missing argument 'DATA'.")
    paths = {} if data is None else {signature or "": data}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path or name in paths:
            raise click.UsageError(
                f"--signature-data '{pair}': give NAME=DATA, once for each name."
            )
        paths[name] = path
    return paths


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(share * 1000) / 10:g}%"


def _print_section(title: str, rows: Sequence[Mapping[str, Any]], digits: int = 6) -> None:
    if rows:
        click.echo(f"\n{title}")
        print_table(rows, digits)


def _print_exceptions(rows: Sequence[Mapping[str, Any]]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["precision"], row["why"] or "the recipe says so"].append(
            f"{row['name']} ({row['op_type']})"
        )
    if groups:
        click.echo("\nOperators with a precision of their own:")
    for (precision, why), names in groups.items():
        print_line(f"- {listing(names)}: {precision}, since {why}.")


@click.command()
@options.reads_data(model_required=True, runs_model=True)
@click.option("--quantized", required=True, metavar="FILE", help="The model to score.")
@_target_option("Also check the model for this. Exit with status 1 if it is rejected.")
@_goal_options("Exit with status 1 if it is missed.")
@options.top_option
@_report_option
@click.option("--recipe", metavar="FILE.json", help="The model's recipe, for the report.")
@options.overwrite_option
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
    """Score a quantized model, and rank its tensors. A poor one gives exit status 1."""
    if others["recipe"] and not others["report"]:
        raise click.UsageError("--recipe only adds to the report. Give --report too.")
    result = calispan.compare(dataset, model, quantized, progress=True, **others)
    if as_json:
        print_json(result.to_dict(), "failed" if result.shortfalls else "ok")
    else:
        print_line(f"On {plural(result.samples, 'sample')}: {result.scores}.")
        print_table(result.scores.outputs)
        if result.scores.ruined:
            print_line(f"It is ruined: {listing(result.scores.ruined)}.")
        print_line(f"Size: {result.size:,} bytes.")
        if result.check:
            print_line(f"Target: {result.check['target']}. {result.check['summary']}")
        click.echo()
        print_line(
            f"{len(result.tensors)} of {plural(len(model.tensors), 'tensor')} match by name."
        )
        if result.tensors:
            print_line("These add the most noise to what their operator was given:")
            print_top(result.tensors, top)
    if result.shortfalls:
        raise CheckFailedError(f"{quantized}: falls short: {listing(result.shortfalls)}.")


COMMANDS = (quantize, compare)
