"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

import calispan

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
COUNT = click.IntRange(min=1)


def combine(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def model_option(required: bool = False) -> Decorator:
    return click.option(
        "--model", metavar="FILE", required=required, help="A float .tflite or .circle model."
    )


def output_option(help_text: str, required: bool = True) -> Decorator:
    return click.option("-o", "--output", metavar="OUT", required=required, help=help_text)


group_option = click.option(
    "--group", default="value", show_default=True, help="The HDF5 group that holds the samples."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
chunk_option = click.option(
    "--chunk-size", type=COUNT, metavar="N", help="Samples per task.  [default: by sample size]"
)
result_options = combine(
    click.option(
        "-o",
        "--output",
        "outputs",
        metavar="OUT",
        multiple=True,
        required=True,
        help="A result: .bin or .ommd (OMMD), .h5 or .hdf5 (ONE's HDF5). Repeatable.",
    ),
    click.option("--append", is_flag=True, help="Add the runs to existing outputs."),
    overwrite_option,
)
parallel_options = combine(
    chunk_option,
    click.option("--workers", type=COUNT, metavar="N", help="[default: the cores available]"),
    click.option(
        "--scheduler", metavar="NAME", help="sync, threads or processes.  [default: by the job]"
    ),
)


def reads_data(model_required: bool = False) -> Decorator:
    """Add DATA and the options that describe it. The command receives `dataset` and `model`."""

    def open_first(command: Command) -> Command:
        @functools.wraps(command)
        def opened(data: str, model: str | None, group: str, **others: Any) -> None:
            loaded = None if model is None else calispan.load_model(model)
            dataset = calispan.open_dataset(data, loaded, group=group)
            command(dataset=dataset, model=loaded, **others)

        return opened

    return combine(click.argument("data"), model_option(model_required), group_option, open_first)
