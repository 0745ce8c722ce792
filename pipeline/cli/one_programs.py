"""Drop-in replacements for ONE's record-minmax and minmax-embedder."""

from __future__ import annotations

from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_line, run_program
from calispan.tasks.storage.paths import as_path, is_folder
from calispan.tasks.support.errors import CalispanError, plural, warn

_USAGE_ERROR = 255
_RANDOM_RECORDS = 3
_shared_options = options.combine(
    click.option("--min_percentile", default=1.0, show_default=True),
    click.option("--max_percentile", default=99.0, show_default=True),
    click.option("-V", "--verbose", is_flag=True, help="Print the ranges."),
    click.version_option(package_name="calispan"),
    click.help_option("-h", "--help"),
)


@click.command()
@click.option("--input_model", required=True, metavar="FILE")
@click.option("--output_model", required=True, metavar="FILE")
@click.option("--input_data", metavar="PATH")
@click.option("--random_data", is_flag=True, help="Use noise instead, to try out a toolchain.")
@options.state_option
@click.option(
    "--input_data_format",
    default="h5",
    show_default=True,
    type=options.choice("h5", "hdf5", "list", "filelist", "dir", "directory"),
)
@click.option("--mode", type=options.choice("percentile", "moving_average"), default="percentile")
@click.option("--moving_avg_batch", default=16, show_default=True)
@click.option("--moving_avg_const", default=0.1, show_default=True)
@click.option("--num_threads", type=options.COUNT, default=1, show_default=True)
@click.option("--generate_profile_data", is_flag=True, help="Add ONE's provenance tables.")
@_shared_options
def record_minmax(input_model: str, input_data: str | None, mode: str, **flags: Any) -> None:
    """Record a model's activation ranges, and write them into a copy of it."""
    model = calispan.load_model(input_model, state=flags["state"])
    if (input_data is None) != flags["random_data"]:
        raise CalispanError(
            "Give --input_data. Ranges from random data make an inaccurate model, so ask for "
            "those with --random_data instead."
        )
    if input_data is None:
        warn("No --input_data: calibrating on random data, which gives poor accuracy.")
    elif flags["input_data_format"].startswith("dir") and not is_folder(as_path(input_data)):
        raise CalispanError(f"{input_data}: not a directory. Check --input_data_format.")
    data = _random_records(model) if input_data is None else input_data
    runs = calispan.record(data, model, workers=flags["num_threads"], progress=True)
    own = "percentile" if mode == "percentile" else "moving_avg"
    settings = {name: value for name, value in flags.items() if own in name}
    ranges = calispan.estimate_ranges(runs, method=mode.replace("_", "-"), **settings)
    _write(ranges, model, flags["output_model"], flags["verbose"], flags["generate_profile_data"])


@click.command()
@click.argument("model")
@click.argument("minmax")
@click.option("-o", "output", default="out.circle", show_default=True, metavar="FILE")
@_shared_options
def minmax_embedder(
    model: str, minmax: str, output: str, verbose: bool, **percentiles: Any
) -> None:
    """Write the percentile ranges of recorded runs into a copy of their model."""
    loaded = calispan.load_model(model)
    ranges = calispan.estimate_ranges(minmax, loaded, method="percentile", **percentiles)
    _write(ranges, loaded, output, verbose)


def _write(
    ranges: calispan.Ranges,
    model: calispan.Model,
    output: str,
    verbose: bool,
    profile: bool = False,
) -> None:
    calispan.export_ranges(ranges, output, model, to="model", overwrite=True, profile_data=profile)
    if verbose:
        click.echo(str(ranges))
    print_line(f"Wrote the ranges of {plural(ranges.runs, 'record')} to {output}.")


def _random_records(model: calispan.Model) -> tuple[Any, ...]:
    import numpy as np

    random = np.random.default_rng(0)
    spans = {"f": (-5, 5), "b": (0, 2)}
    arrays = []
    for spec in model.inputs:
        values = random.uniform(
            *spans.get(spec.dtype.kind, (0, 101)), (_RANDOM_RECORDS, *spec.unit_shape)
        )
        arrays.append((values if spec.dtype.kind == "f" else np.floor(values)).astype(spec.dtype))
    return tuple(arrays)


def record_minmax_main() -> None:
    run_program(record_minmax, "calispan-record-minmax", _USAGE_ERROR)


def minmax_embedder_main() -> None:
    run_program(minmax_embedder, "calispan-minmax-embedder", _USAGE_ERROR)
