"""From data to a quantized model: record, build candidates, verify the best, and mend it."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from calispan.pipeline.blockwise.packing import choose_packing
from calispan.pipeline.blockwise.work import open_work
from calispan.pipeline.execution.job import token_of
from calispan.pipeline.execution.kept import open_kept
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.criteria import MetricLike, criteria_for
from calispan.pipeline.measuring.inputs import as_file
from calispan.pipeline.measuring.screening import without_bad_samples
from calispan.pipeline.publishing.outputs import (
    PathArg,
    job_inputs,
    require_suffix,
)
from calispan.pipeline.publishing.publication import open_files
from calispan.pipeline.quantizing.destination import Destination
from calispan.pipeline.quantizing.feeds import fingerprint_of, open_feeds
from calispan.pipeline.quantizing.flow import Place, make_model
from calispan.pipeline.quantizing.request import (
    Request,
    by_name,
    named_method,
    patterns,
    range_type,
)
from calispan.pipeline.quantizing.result import Quantization
from calispan.pipeline.quantizing.tuned_float import tuned_float_paths
from calispan.pipeline.report.model_page import model_page
from calispan.pipeline.report.page import check_page_name
from calispan.tasks.backends import exported, output_paths, with_content, writer_for
from calispan.tasks.core.goal import Goal
from calispan.tasks.datasets import DataLike
from calispan.tasks.datasets.dataset import unchanged
from calispan.tasks.formats import recipe_json
from calispan.tasks.formats.labels import LabelsLike
from calispan.tasks.frontends import ModelLike, format_for, load_model
from calispan.tasks.methods import ClippingOptions
from calispan.tasks.models.model import Model
from calispan.tasks.schemes import DTYPES, WEIGHTS_ONLY
from calispan.tasks.search.acceptance import NoWorkingModelError
from calispan.tasks.steps import statistics_for_steps
from calispan.tasks.storage.paths import as_path
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import CalispanError, CheckFailedError, require
from calispan.tasks.support.python_terms import public
from calispan.tasks.targets import choose_target
from calispan.tasks.targets.recipe import Recipe


@public
def quantize(
    data: DataLike,
    model: ModelLike,
    output: PathArg,
    *,
    signature: str | None = None,
    state: str | None = None,
    feed_back: Mapping[str, str] | None = None,
    method: str = "auto",
    target: str | None = None,
    dtype: str | None = None,
    weight_bits: int | None = None,
    block_size: int | None = None,
    max_size: int | str | None = None,
    corrections: Mapping[str, tuple[float, float]] | None = None,
    keep_float: str | Iterable[str] = (),
    keep_int16: str | Iterable[str] = (),
    integer_only: bool = False,
    io: str | None = None,
    repair: bool = True,
    keep_outliers: bool = False,
    min_sqnr: float | None = None,
    max_kl: float | None = None,
    max_drop: float | None = None,
    min_metric: float | None = None,
    labels: LabelsLike | None = None,
    metric: MetricLike | None = None,
    recipe: PathArg | None = None,
    save_recipe: PathArg | None = None,
    save_float: PathArg | None = None,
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
        model: Anything that `load_model` takes, or a torch.nn.Module.
        output: The quantized model, in the same format. A PyTorch model gets the format that this
            names. A folder also gets a Hugging Face model's configuration and processor.
        signature: The entry point that the data feeds, if not the model's first subgraph.
        state: For a model that keeps state between calls: "stream" or "reset".
        feed_back: By an output's name, the input that gets it with the next sample.
        method: One of `estimate_ranges`, or "auto", which chooses among them and then tunes
            the model, keeping each step that measures better on held-out samples.
        target: The hardware or runtime that the model is for, whose checker it must pass: "cpu",
            "litert", "ethos-u", "tflite-micro", "onert", "one", "openvino", "qnn" or "tensorrt".
            By default it is "cpu" for .onnx, "litert" for .tflite and "one" for .circle.
        dtype: The activations' type, if not the target's own: "int8", "int16" or "uint8"; or
            "dynamic", to round them as the model runs; or "weights", to leave them floats.
        weight_bits: 4, 7 or 8. With 4, a transformer's weights are packed in blocks, and its
            activations stay floats. The default is 7 for ONNX with int8 activations, since 8 can
            overflow on x86 processors without VNNI, and 8 otherwise.
        block_size: How many weights share a scale, with 4 or 8 bits. By default, 32.
        max_size: With 4 bits, the most bytes, or a size such as "90MB". As many layers get 8 bits
            as fit into it.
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
        max_kl: The most KL divergence that a language model may have, likewise. By default, 0.5.
        max_drop: How far the accuracy or `metric` may fall, likewise.
        min_metric: The worst that it may be, likewise. For an error rate, that is its highest.
        labels: Each sample's class, by its original index: a .npy file, a text file with one on
            each line, or an array; or the name or place of the class in each item of the data.
            Both models' top-1 accuracy on the first output is reported.
        metric: Another measure than accuracy: a name, such as "f1", "ndcg" or "wer"; a SetMetric;
            or a function of a sample's original index and its list of outputs, whose mean counts.
        recipe: A file from `save_recipe`, edited or not, to build from with no search.
        save_recipe: A .json file to write every decision to.
        save_float: Also write the float model there, as it was exported from PyTorch.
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
    named_method(method, DTYPES[0], options)  # Before a large model is read.
    data, model = as_file(data, model, format_for(output))
    model = load_model(model, signature=signature, state=state, feed_back=feed_back)
    against = {
        **{"--dtype": dtype, "--io": io, "--integer-only": integer_only, "--target": target},
        **{"--method": method, "--set": corrections, "--keep-int16": keep_int16},
        **{"--recipe": recipe, "--save-recipe": save_recipe, "--tuned-float": tuned_float},
    }
    packing = choose_packing(model, weight_bits, block_size, max_size, against)
    if not packing:
        require(*writer_for(model.format).NEEDS)
    if packing:
        table, stored = choose_target(model, WEIGHTS_ONLY, name="cpu"), None
    elif recipe is None:
        table, stored = choose_target(model, dtype, weight_bits, integer_only, target), None
    else:
        stored = _read_recipe(
            as_path(recipe), model, method, target, dtype, weight_bits, integer_only
        )
        table = stored.target
    feeds, model = open_feeds(data, model)
    if packing and feeds[1:]:
        raise CalispanError(f"{model.label}: for {packing}, give the data of one signature only.")
    place_for = Destination.of(output, model, feeds[0].dataset.home)
    request = Request(
        model,
        named_method(method, range_type(table), options),
        table,
        by_name(model, corrections),
        patterns(keep_float),
        patterns(keep_int16),
        io,
        Goal(repair, min_sqnr, max_drop, min_metric=min_metric, max_kl=max_kl),
        keep_outliers,
        place_for.model,
        None if tuned_float is None else as_path(tuned_float),
        report is not None,
    )
    inputs = [path for feed in feeds for path in job_inputs(feed.dataset, model)]
    inputs += place_for.settings.values()
    paths = [*_checked_paths(request, save_recipe, report, save_float), *place_for.settings]
    settings = (
        fingerprint_of(feeds, model),
        request,
        str(labels),
        metric,
        stored and stored.key,
        packing,
    )
    with ExitStack() as stack:
        stack.enter_context(place_for.folders())
        publish = stack.enter_context(open_files(paths, overwrite, inputs, token_of(*settings)))
        where, kept = stack.enter_context(open_scheduler(scheduler, workers)), None
        feeds = [x._replace(dataset=without_bad_samples(x.dataset, where, progress)) for x in feeds]
        criteria = criteria_for(feeds[0].dataset, model, labels, metric, request.goal)
        if packing:
            fingerprint = fingerprint_of(feeds, model, lasting=True)
            kept = stack.enter_context(open_work(request.output, runs, fingerprint, inputs))
        elif runs is not None and (not stored or statistics_for_steps(stored.steps)):
            fingerprint = fingerprint_of(feeds, model, lasting=True)
            kept = stack.enter_context(open_kept(runs, "quantize", fingerprint, inputs))
        place = Place(where, stack.enter_context(Scratch()).folder, kept, progress)
        try:
            with unchanged(*(feed.dataset for feed in feeds)):
                if packing:
                    from calispan.pipeline.blockwise.flow import make_packed_model

                    made = make_packed_model(request, packing, feeds[0], criteria, place)
                else:
                    given = (stored, str(recipe)) if stored else None
                    made = make_model(request, feeds, criteria, given, place)
        except NoWorkingModelError as error:
            raise CheckFailedError(
                f"{model.label}: no working model came out, so none was written: {error}"
            ) from None
        result, files, written_recipe = made
        files |= place_for.copies()
        if save_float is not None:
            files |= exported(with_content(model), model, as_path(save_float))
        if save_recipe is not None:
            files[as_path(save_recipe)] = [written_recipe]
        if report is not None:
            home = as_path(report).absolute().parent
            files[as_path(report)] = [model_page(result._account, home, result.rows(), result.io)]
        publish(files)
    return result


def _checked_paths(
    request: Request, recipe: PathArg | None, report: PathArg | None, save_float: PathArg | None
) -> list[Path]:
    model, suffix = request.model, f".{request.model.format}"
    require_suffix(request.output, (suffix,), f"the quantized model is a {suffix} file")
    paths = output_paths(model, request.output)
    if recipe is not None:
        require_suffix(recipe, (".json",), "a recipe is a JSON file")
        paths.append(as_path(recipe))
    if tuned := request.tuned_float:
        require_suffix(tuned, (suffix,), "the tuned model keeps its format")
        paths += output_paths(model, tuned) + tuned_float_paths(model, tuned)
    if save_float is not None:
        require_suffix(save_float, (suffix,), "the float model has the quantized one's format")
        paths += output_paths(model, as_path(save_float))
    if report is not None:
        check_page_name(report)
        paths.append(as_path(report))
    return paths


def _read_recipe(
    path: Path,
    model: Model,
    method: str,
    name: str | None,
    dtype: str | None,
    weight_bits: int | None,
    integer_only: bool,
) -> Recipe:
    recipe = recipe_json.read_for(path, model)
    target, weights = recipe.target, recipe.target.scheme.weights
    for flag, fits in {
        "--method": method in ("auto", recipe.method),
        "--target": name in (None, target.name),
        "--dtype": dtype in (None, DTYPES[0], target.scheme.dtype),
        "--weight-bits": weight_bits in (None, weights and weights.bits),
    }.items():
        if not fits:
            raise CalispanError(f"{path}: has its own {flag}. Leave that flag out, or the recipe.")
    return replace(recipe, target=replace(target, integer_only=target.integer_only or integer_only))
