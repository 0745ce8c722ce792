"""Options that several commands share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import click

import calispan
from calispan.pipeline.cli.console import expect_json
from calispan.tasks.statistics import OPTIONAL, flag_for
from calispan.tasks.support.errors import log

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
COUNT = click.IntRange(min=1)


def combine(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def model_option(required: bool = False) -> Decorator:
    return click.option(
        "--model",
        metavar="MODEL",
        required=required,
        help="A float .tflite, .circle, .onnx or .pt2 file, hf:NAME, or a saved model's folder.",
    )


def output_option(help_text: str, required: bool = True) -> Decorator:
    return click.option("-o", "--output", metavar="OUT", required=required, help=help_text)


signature_option = click.option(
    "--signature", metavar="NAME", help="The entry point that the data feeds.  [default: the first]"
)


def _pairs(_context: Any, _option: Any, texts: list[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        output, _, fed = map(str.strip, text.partition("="))
        if not output or not fed or output in pairs:
            raise click.BadParameter(f"'{text}' is not OUTPUT=INPUT, once for each output.")
        pairs[output] = fed
    return pairs


state_option = combine(
    click.option(
        "--state",
        type=click.Choice(("stream", "reset"), case_sensitive=False),
        help="For a model that keeps state: do the samples follow each other, or start anew?",
    ),
    click.option(
        "--feed-back",
        metavar="OUTPUT=INPUT",
        multiple=True,
        callback=_pairs,
        help="Give an output to the next sample, as this input. Repeatable.",
    ),
)
group_option = click.option(
    "--group", default="value", show_default=True, help="The group or array that holds the samples."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
json_option = click.option(
    "--json", "as_json", is_flag=True, callback=expect_json, help="Print JSON, whatever happens."
)
top_option = click.option(
    "--top", type=COUNT, default=10, show_default=True, help="How many rows of each list to print."
)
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
        help="A result: .bin or .ommd (OMMD), .h5 or .hdf5 (ONE's HDF5) or .zarr. Repeatable.",
    ),
    click.option("--append", is_flag=True, help="Add the runs to existing outputs."),
    click.option(
        "--force", is_flag=True, help="Append even repeated samples, or other preprocessing."
    ),
    overwrite_option,
)
parallel_options = combine(
    click.option("--workers", type=COUNT, metavar="N", help="[default: the cores available]"),
    click.option(
        "--scheduler",
        metavar="NAME",
        help="sync, threads, processes, tcp://HOST:PORT or tls://HOST:PORT.  [default: by the job]",
    ),
)
statistic_options = combine(
    *(
        click.option(flag_for(name), is_flag=True, help=f"{option.help}, into a .zarr output.")
        for name, option in OPTIONAL.items()
    )
)


def runs_option(help_text: str) -> Decorator:
    return click.option("--runs", metavar="STORE.zarr", help=help_text)


def numbers(_context: Any, _option: Any, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(x) for x in re.findall(r"[^,;\s()\[\]]+", text)]
    except ValueError:
        raise click.BadParameter(f"'{text}' is not numbers, such as 127.5 or 1,2,3.") from None


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _corrections(context: Any, option: Any, texts: list[str]) -> dict[str, tuple[float, float]]:
    corrections = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
        values = numbers(context, option, ends) or []
        if not name or len(values) != 2:
            raise click.BadParameter(f"'{text}' is not NAME=MIN,MAX.")
        corrections[name.strip()] = (values[0], values[1])
    return corrections


method_options = combine(
    click.option("--min-percentile", type=float, metavar="P", help="[default: 1; of values, 0.01]"),
    click.option(
        "--max-percentile", type=float, metavar="P", help="[default: 99; of values, 99.99]"
    ),
    click.option("--moving-avg-batch", type=int, metavar="N", help="[default: 16]"),
    click.option("--moving-avg-const", type=float, metavar="C", help="[default: 0.1]"),
    click.option(
        "--set",
        "corrections",
        multiple=True,
        callback=_corrections,
        metavar="NAME=MIN,MAX",
        help="Correct one tensor's range. Repeatable.",
    ),
)


def list_option(flag: str, help_text: str) -> Decorator:
    return click.option(
        flag,
        metavar="LIST",
        multiple=True,
        callback=lambda _context, _option, lists: ",".join(lists),
        help=help_text,
    )


exclude_option = list_option("--exclude", "Leave samples out, such as 3,17,40-45.")

_IMAGE_OPTIONS = ("resize", "resize_to", "interpolation", "mean", "std", "channels", "layout")
data_options = combine(
    group_option,
    click.option("--limit", type=COUNT, metavar="N", help="Use only the first N samples."),
    exclude_option,
    click.option(
        "--resize", type=choice("stretch", "crop"), help="For images.  [default: stretch]"
    ),
    click.option(
        "--resize-to",
        type=COUNT,
        metavar="N",
        help="Set the shorter side, then cut out the centre.",
    ),
    click.option(
        "--interpolation",
        type=choice("bilinear", "plain-bilinear", "bicubic", "lanczos", "nearest"),
        help="plain-bilinear is OpenCV's and TensorFlow's.  [default: bilinear]",
    ),
    click.option(
        "--mean",
        callback=numbers,
        metavar="M",
        help="Subtracted from pixels (0 to 255); one, or one per channel.",
    ),
    click.option(
        "--std",
        callback=numbers,
        metavar="S",
        help="Then divides them. A float input needs one of the two.",
    ),
    click.option("--channels", type=choice("rgb", "bgr"), help="For images.  [default: rgb]"),
    click.option("--layout", type=choice("nhwc", "nchw"), help="[default: the model's]"),
    click.option(
        "--column",
        metavar="NAME",
        multiple=True,
        help="A table's text, paths or numbers. Give two for pairs of sentences.",
    ),
    click.option("--label-column", metavar="NAME", help="A table's labels."),
    click.option(
        "--processor",
        metavar="NAME_OR_FOLDER",
        help="A Hugging Face processor to prepare the data.  [default: the model's own]",
    ),
    click.option(
        "--tokenizer", metavar="FILE", help="For text: a tokenizer.json, a folder or a hub name."
    ),
    click.option("--max-length", type=COUNT, metavar="N", help="Keep N tokens of each sentence."),
    click.option("--sample-rate", type=COUNT, metavar="HZ", help="Resample recordings to this."),
    click.option(
        "--frame-length", type=COUNT, metavar="N", help="Cut them into frames of N values."
    ),
    click.option("--hop-length", type=COUNT, metavar="N", help="Start a frame every N values."),
    click.option(
        "--skip-bad",
        type=click.IntRange(min=0),
        default=0,
        metavar="N",
        help="Let up to N unreadable samples pass.",
    ),
    click.option("--sparse", is_flag=True, help="Read what was never stored as the fill value."),
)


def take_data_options(others: dict[str, Any]) -> dict[str, Any]:
    """Remove `data_options` from a command's arguments, as keywords for `open_dataset`."""
    image = {name: value for name in _IMAGE_OPTIONS if (value := others.pop(name)) is not None}
    names = (
        *("group", "limit", "exclude", "column", "label_column", "processor", "tokenizer"),
        *("max_length", "sample_rate", "frame_length", "hop_length", "skip_bad", "sparse"),
    )
    return {
        **{name: others.pop(name) for name in names},
        "preprocessing": calispan.Preprocessing(**image) if image else None,
    }


def take_state_options(others: dict[str, Any]) -> dict[str, Any]:
    """Likewise, for `load_model`."""
    return {name: others.pop(name, None) for name in ("state", "feed_back")}


def loaded_model(model: str, quantized: str | None, **entry: Any) -> calispan.Model:
    """A PyTorch model is exported to the format of the `quantized` one."""
    from calispan.tasks.frontends import format_for

    return calispan.load_model(model, export_to=format_for(quantized), **entry)


def opened_data(
    data: str, model: calispan.Model | None, settings: dict[str, Any]
) -> calispan.Dataset:
    dataset = calispan.open_dataset(data, model, **settings)
    if dataset.preprocessing:
        log.info(f"Preprocessing: {dataset.preprocessing}.")
    return dataset


def reads_data(model_required: bool = False, runs_model: bool = False) -> Decorator:
    """Add DATA and the options that describe it. The command receives `dataset` and `model`."""

    def open_first(command: Command) -> Command:
        @functools.wraps(command)
        def opened(data: str, model: str | None, signature: str | None, **others: Any) -> None:
            entry = {"signature": signature, **take_state_options(others)}
            if (given := next(filter(entry.get, entry), "")) and not model:
                raise click.UsageError(f"--{given.replace('_', '-')} needs --model.")
            loaded = (
                None if model is None else loaded_model(model, others.get("quantized"), **entry)
            )
            dataset = opened_data(data, loaded, take_data_options(others))
            command(dataset=dataset, model=loaded, **others)

        return opened

    return combine(
        click.argument("data"),
        model_option(model_required),
        signature_option,
        *[state_option] * runs_model,
        data_options,
        open_first,
    )
