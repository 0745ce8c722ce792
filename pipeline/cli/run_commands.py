"""Commands that make and move runs: record, merge, inspect and demo."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_json, print_line, print_table
from calispan.tasks.core.errors import plural
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.statistics import OPTIONAL, flag_for


@click.command()
@options.reads_data()
@options.result_options
@options.statistic_options
@options.chunk_option
@options.parallel_options
def record(
    dataset: calispan.Dataset, model: calispan.Model | None, outputs: list[str], **others: Any
) -> None:
    """Record each tensor's min and max for every sample.

    Without --model, the dataset's own tensors are recorded.
    """
    for name in OPTIONAL:
        if others[name] and not any(map(is_store_name, outputs)):
            raise click.UsageError(f"Only a run store keeps {flag_for(name)}. Add -o runs.zarr.")
    start = time.perf_counter()
    runs = calispan.record(dataset, model, outputs, progress=True, **others)
    print_line(
        f"Recorded {plural(len(runs), 'sample')} of {plural(len(runs.tensors), 'tensor')} "
        f"in {time.perf_counter() - start:.1f} s to {', '.join(outputs)}."
    )


@click.command()
@click.argument("runs", nargs=-1, required=True)
@options.result_options
@click.option("--recover", is_flag=True, help="Keep the whole runs of a cut-off OMMD file.")
def merge(runs: list[str], outputs: list[str], **others: Any) -> None:
    """Join result files in order, or convert one."""
    merged = calispan.merge(runs, outputs, **others)
    print_line(
        f"Wrote {plural(len(merged), 'run')} of {plural(len(merged.tensors), 'tensor')} "
        f"to {', '.join(outputs)}."
    )


@click.command()
@click.argument("file")
@options.model_option()
@options.data_options
@options.json_option
def inspect(file: str, model: str | None, as_json: bool, **others: Any) -> None:
    """Describe a dataset, model or result file."""
    reading = options.take_data_options(others)
    if reading["limit"] or reading["exclude"] or reading["preprocessing"]:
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
        elif isinstance(value, list):
            print_line(f"{key}: {', '.join(value)}")
        elif value is not None:
            print_line(f"{key.replace('_', ' ')}: {value}")


@click.command()
@click.argument("folder", metavar="[DIR]", default="calispan-demo")
def demo(folder: str) -> None:
    """Calibrate a small bundled model, and leave the files in DIR."""
    runs = calispan.demo(folder, progress=True)
    path = Path(folder)
    print_table(calispan.inspect(path / "minmax.bin", path / "fashion.tflite")["tensors"])
    click.echo()
    print_line(f"Calibrated on {len(runs)} Fashion-MNIST images. The files are in {folder}.")
    print_line(f"Open {path / 'report.html'} to see the findings.")


COMMANDS = (record, merge, inspect, demo)
