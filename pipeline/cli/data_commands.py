"""Commands that write tensors: dataset, pack and dump."""

from __future__ import annotations

from typing import Any

import click

import calispan
from calispan.pipeline.cli import options
from calispan.pipeline.cli.console import print_line
from calispan.tasks.support.errors import plural


@click.command()
@options.reads_data()
@click.option("--input", default=0, show_default=True, metavar="J", help="Which input to pack.")
@click.option("--axis", default=0, show_default=True, metavar="A", help="Where samples go.")
@options.chunk_option
@options.output_option("A .zarr store, whose root is the array.")
@options.parallel_options
@options.overwrite_option
def pack(
    dataset: calispan.Dataset, model: calispan.Model | None, output: str, **others: Any
) -> None:
    """Stack one input of every sample into a Zarr array."""
    array = calispan.write_array(dataset, model, output, progress=True, **others)
    print_line(
        f"Packed {plural(len(dataset), 'sample')} as {array.dtype} {array.shape} to {output}."
    )


@click.command()
@options.reads_data(model_required=True, runs_model=True)
@click.option("--sample", type=int, required=True, metavar="I", help="The sample's index.")
@options.output_option("An .h5 file, in nnkit's layout.")
@options.overwrite_option
def dump(dataset: calispan.Dataset, model: calispan.Model, output: str, **others: Any) -> None:
    """Export every float tensor of one sample."""
    tensors = calispan.dump(dataset, model, output, **others)
    print_line(f"Wrote {plural(len(tensors), 'tensor')} of sample {others['sample']} to {output}.")


@click.command("dataset")
@options.reads_data()
@options.output_option("An .h5 file, in ONE's calibration layout.")
@options.parallel_options
@options.overwrite_option
def convert(
    dataset: calispan.Dataset, model: calispan.Model | None, output: str, **others: Any
) -> None:
    """Write any data as ONE's calibration HDF5."""
    calispan.write_dataset(dataset, model, output, progress=True, **others)
    print_line(f"Wrote {plural(len(dataset), 'sample')} to {output}.")


COMMANDS = (convert, pack, dump)
