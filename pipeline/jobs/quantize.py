"""From data to a quantized model: record once, build candidates, score them, keep the best."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from dask.task_spec import Task
from dask.typing import Key

from calispan.pipeline.execution.local import count_workers, run_locally
from calispan.pipeline.execution.progress import show_progress
from calispan.pipeline.jobs.compare import hint_if_poor, score_models
from calispan.pipeline.jobs.record import record
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs, require_suffix
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import ModelLike, backend_for, load_model, read_graph, with_content
from calispan.tasks.chunk.build import build_quantized
from calispan.tasks.core.errors import (
    CalispanError,
    file_errors,
    listing,
    log,
    one_of,
    plural,
    warn,
)
from calispan.tasks.core.model import Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.selection import find_tensor
from calispan.tasks.core.text_table import Row, html_table, text_table
from calispan.tasks.datasets import DataLike, open_dataset
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.methods import HISTOGRAM_METHODS, METHODS, ClippingOptions, owners_of
from calispan.tasks.methods.candidates import (
    left_in_float,
    make_candidates,
    method_for,
    unfit_tensors,
)

_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_SCORED = 4, 8, 256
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
    overwrite: bool = False,
    workers: int | None = None,
    progress: bool = False,
    **options: Unpack[ClippingOptions],
) -> Quantization:
    """Calibrate, and have the model's own quantizer make its activations `dtype`.

    "auto" tries every method, and keeps the one with the least error on held-out samples.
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
    method, calibration, scoring = _divide(dataset, method)

    with tempfile.TemporaryDirectory(prefix="calispan-") as scratch:
        prepared = prepare(model, dtype, Path(scratch))
        counting = method in ("auto", *HISTOGRAM_METHODS)
        runs = record(
            calibration,
            prepared,
            histograms=counting,
            workers=workers,
            scheduler="threads",
            progress=progress,
        )
        graph = read_graph(with_content(prepared))
        candidates = make_candidates(
            runs, graph, None if method == "auto" else named, dtype, corrections
        )
        in_float = left_in_float(graph, unfit_tensors(runs, corrections))
        if in_float:
            log.info(
                f"Leaving {plural(len(in_float), 'tensor')} in float, around masks and "
                f"ranges that no scale can cover: {listing(sorted(in_float), 3)}."
            )
        precision = Precision(dtype, weight_bits or widths[0], frozenset(in_float))
        built = _build(prepared, candidates, precision, workers, progress)
        scores = _score(scoring, prepared, built, workers, progress)
        best = next(ranges for ranges in candidates if ranges.method == next(iter(scores)))
        chosen = built[best.method]
        assert isinstance(chosen, Model)
        publish_one(target, partial(shutil.copyfile, chosen.path))
    result = Quantization(best, scores, tuple(scoring.samples), held_out=method == "auto")
    wider = "try --dtype int16, and " if dtype == "int8" else ""
    hint_if_poor(result.scores, f"If it is right, {wider}run `calispan compare` to find the cause.")
    return result


def prepare(model: Model, dtype: str, folder: Path) -> Model:
    try:
        content = backend_for(model.format).prepare(with_content(model), dtype)
    except RuntimeError as error:
        raise CalispanError(
            f"{model.label}: cannot be made ready for {dtype}: {error} "
            "Export it with a later operator set."
        ) from error
    path = folder / f"float.{model.format}"
    with file_errors(path, "write"):
        path.write_bytes(content)
    return replace(load_model(path), label=model.label)


def _divide(dataset: Dataset, method: str) -> tuple[str, Dataset, Dataset]:
    """The method to use, the samples to calibrate with, and those to score on."""
    count = len(dataset) // _HELD_OUT_SHARE
    if method == "auto" and count < _FEWEST_HELD_OUT:
        warn(
            f"With {plural(len(dataset), 'sample')}, none can be held out to choose a method, so "
            f"{_SAFE_METHOD} is used. auto needs {_HELD_OUT_SHARE * _FEWEST_HELD_OUT}."
        )
        method = _SAFE_METHOD
    # At random, since data is often sorted by class.
    shuffled = np.random.default_rng(0).permutation(np.asarray(dataset.samples)).tolist()
    scored = shuffled[: min(count, _MOST_SCORED) if method == "auto" else _MOST_SCORED]
    calibration = open_dataset(dataset, exclude=scored) if method == "auto" else dataset
    return method, calibration, replace(dataset, samples=tuple(sorted(scored)))


def _build(
    model: Model,
    candidates: Sequence[Ranges],
    precision: Precision,
    workers: int | None,
    progress: bool,
) -> dict[str, Model | CalispanError]:
    graph: dict[Key, Any] = {}
    for number, ranges in enumerate(candidates):
        path, key = model.path.with_stem(f"candidate-{number}"), ranges.method
        graph[key] = Task(key, build_quantized, model, ranges, precision, path)
    built = {}
    with show_progress(progress, "Quantizing", len(graph), unit="candidates") as advance:

        def receive(key: Key, result: Model | CalispanError) -> None:
            built[key] = result
            advance(1)

        # Processes, since both quantizers hold the GIL and change their process's logging.
        run_locally(graph, graph, receive, "processes", count_workers(workers))
    return {ranges.method: built[ranges.method] for ranges in candidates}


def _score(
    dataset: Dataset,
    reference: Model,
    built: Mapping[str, Model | CalispanError],
    workers: int | None,
    progress: bool,
) -> dict[str, Scores]:
    """The candidates that run, best first."""
    models = {name: model for name, model in built.items() if isinstance(model, Model)}
    found = score_models(dataset, reference, list(models.values()), workers, progress)
    results = {**built, **dict(zip(models, found, strict=True))}
    failures = {name: x for name, x in results.items() if isinstance(x, CalispanError)}
    if len(failures) == len(results):
        raise CalispanError(
            f"{reference.label}: no working model came out, so none was written: "
            f"{next(iter(failures.values()))} `calispan ranges --to` hands the ranges over, "
            "so that you can run the quantizer with other settings."
        )
    for name, error in failures.items():
        warn(f"The candidate '{name}' is dropped: {error}")
    scores = [(name, x) for name, x in results.items() if isinstance(x, Scores)]
    return dict(sorted(scores, key=lambda item: item[1].merit, reverse=True))
