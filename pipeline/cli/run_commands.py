"""Commands that make and move runs: record, merge, inspect and demo."""

from __future__ import annotations

from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_json, print_line, print_table
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.statistics import OPTIONAL, flag_for
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import plural


@click.command()
@options.reads_data(runs_model=True)
@options.result_options
@options.statistic_options
@options.chunk_option
@options.parallel_options
@options.json_option
def record(
    dataset: calispan.Dataset,
    model: calispan.Model | None,
    outputs: list[str],
    as_json: bool,
    **others: Any,
) -> None:
    """Record each tensor's min and max for every sample.

    Without --model, the dataset's own tensors are recorded.
    """
    for name in OPTIONAL:
        if others[name] and not any(map(is_store_name, outputs)):
            raise click.UsageError(f"Only a run store keeps {flag_for(name)}. Add -o runs.zarr.")
    made = calispan.record_to(outputs, dataset, model, progress=True, **others)
    if as_json:
        print_json(made)
        return
    for each in made["skipped"]:
        print_line(f"Skipped: {each['reason']}")
    print_line(
        f"Recorded {plural(made['samples'], 'sample')} of {plural(made['tensors'], 'tensor')} "
        f"in {made['seconds']:.1f} s to {', '.join(outputs)}."
    )


@click.command()
@click.argument("runs", nargs=-1, required=True)
@options.result_options
@click.option("--recover", is_flag=True, help="Keep the whole runs of a cut-off OMMD file.")
@options.json_option
def merge(runs: list[str], outputs: list[str], as_json: bool, **others: bool) -> None:
    """Join result files in order, or convert one."""
    made = calispan.merge_to(outputs, runs, **others)
    if as_json:
        print_json(made)
    else:
        counts = f"{plural(made['runs'], 'run')} of {plural(made['tensors'], 'tensor')}"
        print_line(f"Wrote {counts} to {', '.join(outputs)}.")


@click.command()
@click.argument("file")
@options.model_option()
@options.data_options
@options.json_option
def inspect(file: str, model: str | None, as_json: bool, **others: Any) -> None:
    """Describe a dataset, model or result file."""
    reading = options.take_data_options(others)
    if any(value for name, value in reading.items() if name != "group"):
        summary = calispan.inspect(calispan.open_dataset(file, model, **reading))
    else:
        summary = calispan.inspect(file, model, group=reading["group"])
    if as_json:
        print_json(summary)
        return
    for key, value in summary.items():
        if key in ("inputs", "tensors"):
            click.echo(f"\n{key}:")
            print_table(value)
        elif key == "recordings":
            for made in (x for x in value or () if "dataset" in x):
                steps = f" ({made['preprocessing']})" if made["preprocessing"] else ""
                skipped = f", skipping {len(made['skipped'])}" if made["skipped"] else ""
                count = plural(made["samples"], "sample")
                print_line(f"recorded: {count} of {made['dataset']}{steps}{skipped}")
        elif isinstance(value, list):
            print_line(f"{key}: {', '.join(value)}")
        elif value is not None:
            print_line(f"{key.replace('_', ' ')}: {value}")


@click.command()
@click.argument("folder", metavar="[DIR]", default="calispan-demo")
def demo(folder: str) -> None:
    """Calibrate a small bundled model, and leave the files in DIR."""
    runs = calispan.demo(folder, progress=True)
    path = as_path(folder)
    print_table(calispan.inspect(path / "minmax.bin", path / "fashion.tflite")["tensors"])
    click.echo()
    print_line(f"Calibrated on {len(runs)} Fashion-MNIST images. The files are in {folder}.")
    print_line(f"Open {path / 'report.html'} to see the findings.")


COMMANDS = (record, merge, inspect, demo)
