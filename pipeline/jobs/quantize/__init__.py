"""From data to a quantized model: record, build candidates, verify the best, and mend it."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from calispan.pipeline.execution.job import token_of
from calispan.pipeline.execution.kept import open_kept
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.jobs.quantize.feeds import fingerprint_of, open_feeds
from calispan.pipeline.jobs.quantize.request import Request, by_name, named_method, patterns
from calispan.pipeline.jobs.quantize.result import Quantization
from calispan.pipeline.jobs.quantize.stages import make_model
from calispan.pipeline.jobs.quantize.tuned_float import tuned_float_paths
from calispan.pipeline.jobs.scoring import criteria_for
from calispan.pipeline.jobs.screening import without_bad_samples
from calispan.pipeline.publishing.outputs import (
    PathArg,
    job_inputs,
    require_suffix,
)
from calispan.pipeline.publishing.publication import open_files
from calispan.pipeline.report.model_page import model_page
from calispan.pipeline.report.page import check_page_name
from calispan.tasks.backends import ModelLike, backend_for, load_model
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.recipe import SELECTION, Recipe
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import unchanged
from calispan.tasks.formats import recipe_json
from calispan.tasks.formats.labels import LabelsLike
from calispan.tasks.methods import ClippingOptions
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import CalispanError
from calispan.tasks.work.score import Metric


def quantize(
    data: DataLike,
    model: ModelLike,
    output: PathArg,
    *,
    signature: str | None = None,
    state: str | None = None,
    method: str = "auto",
    dtype: str = "int8",
    weight_bits: int | None = None,
    corrections: Mapping[str, tuple[float, float]] | None = None,
    keep_float: str | Iterable[str] = (),
    keep_int16: str | Iterable[str] = (),
    integer_only: bool = False,
    io: str | None = None,
    repair: bool = True,
    keep_outliers: bool = False,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    labels: LabelsLike | None = None,
    metric: Metric | None = None,
    recipe: PathArg | None = None,
    save_recipe: PathArg | None = None,
    tuned_float: PathArg | None = None,
    report: PathArg | None = None,
    runs: PathArg | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
    **options: Unpack[ClippingOptions],
) -> Quantization:
    """Calibrate a model, quantize it, and verify it. A poor model is repaired, or refused.

    Args:
        data: A Dataset, or anything that `open_dataset` takes. For a model with several
            signatures, a dictionary with such data under the name of each.
        model: A float .tflite, .circle or .onnx model.
        output: The quantized model, in the same format.
        signature: The entry point that the data feeds, if not the model's first subgraph.
        state: For a model that keeps state between calls: "stream" or "reset".
        method: One of `estimate_ranges`, or "auto", which chooses among them and then tunes
            the model, keeping each step that measures better on held-out samples.
        dtype: The activations' type: "int8" or "int16"; or, for .circle, ONE's own "uint8".
        weight_bits: 7 or 8. The default is 7 for ONNX with int8 activations, since 8 can overflow
            on x86 processors without VNNI, and 8 otherwise.
        corrections: The (min, max) to give some tensors instead, by name or key.
        keep_float: Operators to leave in float, by their output's name, a glob or their type.
        keep_int16: Operators to give 16-bit activations, likewise.
        integer_only: Leave no operator in float, and fail if that cannot be done.
        io: The type of a .tflite's or .circle's inputs and outputs: "int8", "uint8" or "float32".
            By default it is `dtype`, and repair may change it.
        repair: If false, a poor or ruined model is written as it is, with a warning.
        keep_outliers: Go on with samples that stand apart and cost the others accuracy.
        min_sqnr: Decibels that every output must reach on held-out samples. The fewest layers
            are given more precision to get there.
        max_drop: How far the accuracy or `metric` may fall, likewise.
        labels: Each sample's class, by its original index: a .npy file, a text file with one on
            each line, or an array; or the name or place of the class in each item of the data.
            Both models' top-1 accuracy on the first output is reported.
        metric: Instead, a function of a sample's original index and its list of outputs, where
            higher is better. Its mean is reported for both models.
        recipe: A file from `save_recipe`, edited or not, to build from with no search.
        save_recipe: A .json file to write every decision to.
        tuned_float: Also write the float model there, after the passes that keep its function.
            A .tflite holds its ranges; those of NAME.onnx go to NAME.ranges.json.
        report: An .html file that explains the result, with plots.
        runs: A .zarr store that keeps the recordings. An interrupted job resumes from it, and a
            second try on the same model and data records nothing.
        overwrite: Replace an existing output.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
        options: Those of the named method, as in `estimate_ranges`.
    """
    named = named_method(method, dtype, options)
    model = load_model(model, signature=signature, state=state)
    backend = backend_for(model.format)
    stored = (
        None if recipe is None else _read_recipe(as_path(recipe), model, method, dtype, weight_bits)
    )
    dtype = stored.dtype if stored else dtype
    backend.check_quantizable(model, dtype)
    default_bits = stored.weight_bits if stored else backend.weight_bits(dtype)[0]
    feeds, model = open_feeds(data, model)
    request = Request(
        model,
        named,
        dtype,
        default_bits if weight_bits is None else weight_bits,
        by_name(model, corrections),
        patterns(keep_float),
        patterns(keep_int16),
        integer_only,
        io,
        Goal(repair, min_sqnr, max_drop),
        keep_outliers,
        tuned_float is not None,
        as_path(output).name,
    )
    inputs = [path for feed in feeds for path in job_inputs(feed.dataset, model)]
    require_suffix(output, (f".{model.format}",), f"the quantized model is a .{model.format} file")
    paths = [as_path(output)]
    if save_recipe is not None:
        require_suffix(save_recipe, (".json",), "a recipe is a JSON file")
        paths.append(as_path(save_recipe))
    if tuned_float is not None:
        require_suffix(tuned_float, (f".{model.format}",), "the tuned model keeps its format")
        paths += tuned_float_paths(model, as_path(tuned_float))
    if report is not None:
        check_page_name(report)
        paths.append(as_path(report))
    settings = fingerprint_of(feeds, model), request, str(labels), metric, stored and vars(stored)
    with ExitStack() as stack:
        publish = stack.enter_context(open_files(paths, overwrite, inputs, token_of(*settings)))
        where, kept = stack.enter_context(open_scheduler(scheduler, workers)), None
        feeds = [x._replace(dataset=without_bad_samples(x.dataset, where, progress)) for x in feeds]
        criteria = criteria_for(feeds[0].dataset, labels, metric, request.goal)
        if runs is not None and (not stored or stored.steps.keys() - {SELECTION}):
            kept = stack.enter_context(
                open_kept(runs, "quantize", fingerprint_of(feeds, model, lasting=True), inputs)
            )
        with unchanged(*(feed.dataset for feed in feeds)):
            made = make_model(
                request,
                feeds,
                criteria,
                (stored, str(recipe)) if stored else None,
                where,
                kept,
                progress,
            )
        contents = [
            made.content,
            *([] if save_recipe is None else [made.recipe]),
            *made.tuned_float,
        ]
        if report is not None:
            result, home = made.result, as_path(report).absolute().parent
            contents.append(model_page(result._account, home, result.rows(), result.io))
        publish(contents)
    return made.result


def _read_recipe(
    path: Path, model: Model, method: str, dtype: str, weight_bits: int | None
) -> Recipe:
    recipe = recipe_json.read_for(path, model)
    for flag, fits in {
        "--method": method in ("auto", recipe.method),
        "--dtype": dtype in ("int8", recipe.dtype),
        "--weight-bits": weight_bits in (None, recipe.weight_bits),
    }.items():
        if not fits:
            raise CalispanError(f"{path}: has its own {flag}. Leave that flag out, or the recipe.")
    return recipe
