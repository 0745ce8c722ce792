"""From data to a quantized model: record once, build candidates, score them, keep the best."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.kept import open_kept
from calispan.pipeline.execution.schedulers import Scheduler, open_scheduler
from calispan.pipeline.jobs.calibrating import FEWEST_TO_HOLD_OUT, Calibrator, divide, some_to_score
from calispan.pipeline.jobs.compare import hint_if_poor, scoring_job
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs, require_suffix
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import (
    ModelLike,
    backend_for,
    derived,
    load_model,
    read_graph,
    with_content,
)
from calispan.tasks.chunk.build import build_chunk, built_models
from calispan.tasks.core.errors import CalispanError, listing, log, one_of, plural, warn
from calispan.tasks.core.model import Loaded, Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.selection import find_tensor
from calispan.tasks.core.text_table import Row, html_table, text_table
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.methods import METHODS, ClippingOptions, owners_of
from calispan.tasks.methods.candidates import (
    left_in_float,
    make_candidates,
    method_for,
    unfit_tensors,
)

_SAFE_METHOD = "minmax"


@dataclass(frozen=True, repr=False)
class Quantization:
    """What `quantize` chose, and the scores of every candidate that ran, best first."""

    ranges: Ranges
    candidates: Mapping[str, Scores]
    scored_samples: tuple[int, ...]
    held_out: bool

    @property
    def method(self) -> str:
        return self.ranges.method

    @property
    def scores(self) -> Scores:
        return self.candidates[self.method]

    def rows(self) -> list[Row]:
        return [{"method": name, **scores.row()} for name, scores in self.candidates.items()]

    def __repr__(self) -> str:
        return f"<Quantization by {self.method}: {self.scores}>"

    def __str__(self) -> str:
        return text_table(self.rows())

    def _repr_html_(self) -> str:
        return html_table(repr(self)[1:-1], self.rows())


def quantize(
    data: DataLike,
    model: ModelLike,
    output: PathArg,
    *,
    method: str = "auto",
    dtype: str = "int8",
    weight_bits: int | None = None,
    corrections: Mapping[str, tuple[float, float]] | None = None,
    runs: PathArg | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
    **options: Unpack[ClippingOptions],
) -> Quantization:
    """Calibrate a model, quantize it, and measure the error.

    Args:
        data: A Dataset, or anything that `open_dataset` takes.
        model: A float .tflite or .onnx model.
        output: The quantized model, in the same format.
        method: One of `estimate_ranges`, or "auto", which tries them all and keeps the one with
            the least error on held-out samples.
        dtype: The activations' type: "int8" or "int16".
        weight_bits: 7 or 8. The default is 7 for ONNX with int8 activations, since 8 can overflow
            on x86 processors without VNNI, and 8 otherwise.
        corrections: The (min, max) to give some tensors instead, by name or key.
        runs: A .zarr store that keeps the recordings. An interrupted job resumes from it, and a
            second try on the same model and data records nothing.
        overwrite: Replace an existing output.
        workers: How many threads or processes to use. By default, the cores available.
        scheduler: "sync", "threads", "processes", a cluster's address or a Client.
        progress: Show progress on standard error.
        options: Those of the named method, as in `estimate_ranges`.
    """
    one_of("method", method, ("auto", *METHODS))
    one_of("dtype", dtype, ("int8", "int16"))
    tuned = [name for name, value in options.items() if value is not None and owners_of(name)]
    if method == "auto" and tuned:
        raise CalispanError(f"auto tries each method as it is. Choose one to set {min(tuned)}.")
    named = method_for(_SAFE_METHOD if method == "auto" else method, dtype, options)
    model = load_model(model)
    backend_for(model.format).check_quantizable(model)
    widths = backend_for(model.format).weight_bits(dtype)
    if weight_bits not in (None, *widths):
        raise CalispanError(
            f"{model.label}: a .{model.format} model's weights have "
            f"{' or '.join(map(str, sorted(widths)))} bits, not {weight_bits}."
        )
    dataset = open_dataset(data, model)
    require_suffix(output, (f".{model.format}",), f"the quantized model is a .{model.format} file")
    target = checked_output(output, overwrite, job_inputs(dataset, model))
    # By name, since preparing the model can move its operators.
    names = {
        name: model.tensors[find_tensor(model.tensors, name)].label for name in corrections or ()
    }
    corrections = {names[name]: ends for name, ends in (corrections or {}).items()}
    hold_out = method == "auto" and len(dataset) >= FEWEST_TO_HOLD_OUT
    if method == "auto" and not hold_out:
        warn(
            f"With {plural(len(dataset), 'sample')}, none can be held out to choose a method, so "
            f"{_SAFE_METHOD} is used. auto needs {FEWEST_TO_HOLD_OUT}."
        )
    scoring = divide(dataset)[1] if hold_out else some_to_score(dataset)

    with ExitStack() as stack:
        where, kept = stack.enter_context(open_scheduler(scheduler, workers)), None
        if runs is not None:
            fingerprint, inputs = dataset.fingerprint(), job_inputs(dataset, model)
            kept = stack.enter_context(
                open_kept(runs, "quantize", fingerprint | {"model": model.digest}, inputs)
            )
        prepared = prepare(model, dtype)
        calibrator = Calibrator(model, prepared, where, progress, kept)
        recorded = calibrator.record(dataset, None if hold_out else named.name, hold_out)
        graph = read_graph(prepared)
        candidates = make_candidates(
            recorded, graph, None if hold_out else named, dtype, corrections
        )
        in_float = left_in_float(graph, unfit_tensors(recorded, corrections))
        if in_float:
            log.info(
                f"Leaving {plural(len(in_float), 'tensor')} in float, around masks and "
                f"ranges that no scale can cover: {listing(sorted(in_float), 3)}."
            )
        precision = Precision(dtype, weight_bits or widths[0], frozenset(in_float))
        built = _build(prepared, candidates, precision, where, progress)
        scores = _score(scoring, prepared, built, where, progress)
        best = next(ranges for ranges in candidates if ranges.method == next(iter(scores)))
        chosen = built[best.method]
        assert isinstance(chosen, Loaded)
        publish_one(target, lambda path: path.write_bytes(chosen.content))
    result = Quantization(best, scores, tuple(scoring.samples), hold_out)
    wider = "try --dtype int16, and " if dtype == "int8" else ""
    hint_if_poor(result.scores, f"If it is right, {wider}run `calispan compare` to find the cause.")
    return result


def prepare(model: Model, dtype: str) -> Loaded:
    try:
        return derived(model, backend_for(model.format).prepare(with_content(model), dtype))
    except RuntimeError as error:
        raise CalispanError(
            f"{model.label}: cannot be made ready for {dtype}: {error} "
            "Export it with a later operator set."
        ) from error


def _build(
    prepared: Loaded,
    candidates: Sequence[Ranges],
    precision: Precision,
    where: Scheduler,
    progress: bool,
) -> dict[str, Loaded | CalispanError]:
    job = Job(
        name="quantize",
        activity="Quantizing",
        rows=candidates,
        chunk_size=1,
        work=partial(build_chunk, prepared.model, precision),
        merge=None,
        finish=built_models,
        models=[prepared],
        unit="candidates",
        needs_processes=True,
    )
    built: dict[str, Loaded | CalispanError] = {}
    for ranges, result in zip(candidates, execute(job, where, progress), strict=True):
        try:
            if isinstance(result, CalispanError):
                raise result
            built[ranges.method] = derived(prepared.model, result, "the quantized model")
        except CalispanError as error:
            built[ranges.method] = error
    return built


def _score(
    dataset: Dataset,
    reference: Loaded,
    built: Mapping[str, Loaded | CalispanError],
    where: Scheduler,
    progress: bool,
) -> dict[str, Scores]:
    """The candidates that run, best first."""
    models = {name: model for name, model in built.items() if isinstance(model, Loaded)}
    found = execute(scoring_job(dataset, reference, list(models.values()), where), where, progress)
    results = {**built, **dict(zip(models, found, strict=True))}
    failures = {name: x for name, x in results.items() if isinstance(x, CalispanError)}
    if len(failures) == len(results):
        raise CalispanError(
            f"{reference.model.label}: no working model came out, so none was written: "
            f"{next(iter(failures.values()))} `calispan ranges --to` hands the ranges over, "
            "so that you can run the quantizer with other settings."
        )
    for name, error in failures.items():
        warn(f"The candidate '{name}' is dropped: {error}")
    scores = [(name, x) for name, x in results.items() if isinstance(x, Scores)]
    return dict(sorted(scores, key=lambda item: item[1].merit, reverse=True))
