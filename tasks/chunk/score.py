"""The task that runs a float model and quantized ones on a chunk, and measures their errors."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.chunk.runner import Runner
from calispan.tasks.chunk.workbench import Workbench
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.core.model import Model
from calispan.tasks.core.scores import Scores, score
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset


class Difference(NamedTuple):
    """One tensor in one sample. NaN marks a measure that does not apply."""

    signal: float = np.nan
    noise: float = np.nan
    cosine: float = np.nan
    agreement: float = np.nan


def output_errors(
    reference: Model, models: Sequence[Model], bench: Workbench, rows: range, chunk: Dataset
) -> Arrays:
    """For model n, "errors/n" is samples by outputs by `Difference`; "failure/n" says why not."""
    errors = np.empty((len(models), len(chunk), len(reference.outputs), len(Difference._fields)))
    failures: dict[int, str] = {}
    with ExitStack() as stack:

        @cache
        def runner(position: int) -> Runner:
            return stack.enter_context(_borrowed(bench, [*models, reference][position], reference))

        for row, sample in enumerate(chunk.load()):
            wanted = runner(-1).run(chunk, row, sample.tensors).outputs()
            for position in range(len(models)):
                if position not in failures:
                    try:
                        found = runner(position).run(chunk, row, sample.tensors).outputs()
                    except CalispanError as error:
                        failures[position] = str(error)
                    else:
                        errors[position, row] = list(map(difference, wanted, found))
    failed = {f"failure/{position}": np.array([why]) for position, why in failures.items()}
    return {f"errors/{n}": table for n, table in enumerate(errors) if n not in failures} | failed


def output_scores(
    outputs: Sequence[str], models: int, parts: Iterable[Arrays]
) -> list[Scores | CalispanError]:
    whole = concatenated(parts)
    return [
        CalispanError(str(whole[f"failure/{n}"][0]))
        if f"failure/{n}" in whole
        else score(whole[f"errors/{n}"], outputs)
        for n in range(models)
    ]


def tensor_errors(
    reference: Model, model: Model, bench: Workbench, rows: range, chunk: Dataset
) -> Arrays:
    """Samples by the reference's tensors by (signal, noise); NaN where there is no match."""
    names = [tensor.name for tensor in reference.tensors]
    unique = {name for name, count in Counter(names).items() if name and count == 1}
    errors = np.full((len(chunk), len(names), 2), np.nan)
    with (
        _borrowed(bench, reference, reference, unique) as exact,
        _borrowed(bench, model, reference, unique) as runner,
    ):
        for row, sample in enumerate(chunk.load()):
            for each in (exact, runner):
                each.run(chunk, row, sample.tensors)
            for column, name in enumerate(names):
                if name in runner.columns:
                    errors[row, column] = difference(exact.tensor(name), runner.tensor(name))[:2]
    return {"errors": errors}


def concatenated(parts: Iterable[Arrays]) -> Arrays:
    pieces = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            pieces[name].append(values)
    return {name: np.concatenate(each) for name, each in pieces.items()}


def _borrowed(
    bench: Workbench, model: Model, reference: Model, names: Collection[str] = ()
) -> AbstractContextManager["Runner"]:
    return bench.borrowed(model.digest, lambda: Runner(bench.loaded(model), reference, names))


def difference(wanted: NDArray[Any], found: NDArray[Any]) -> Difference:
    if wanted.dtype.kind != "f":  # Classes or indices, whose distance means nothing.
        same = wanted.shape == found.shape and wanted.size and np.mean(wanted == found)
        return Difference(agreement=float(same) if wanted.size else np.nan)
    if wanted.size != found.size:  # As when a detector finds other boxes: all of it is lost.
        found = np.zeros_like(wanted)
    agreement = np.nan
    classes = wanted.shape[-1] if wanted.ndim else 1
    if classes > 1 and wanted.size and (wanted.ndim == 2 or wanted.size == classes):
        top = [values.reshape(-1, classes).argmax(axis=1) for values in (wanted, found)]
        agreement = float(np.mean(top[0] == top[1]))
    x, y = wanted.ravel().astype(float), found.ravel().astype(float)
    counted = np.abs(x) < FLT_MAX
    if not counted.all():
        x, y = x[counted], y[counted]
    with np.errstate(all="ignore"):
        signal, noise = _dot(x, x), _dot(x - y, x - y)
        cosine = np.nan_to_num(_dot(x, y) / np.sqrt(signal * _dot(y, y))) if signal else np.nan
    return Difference(signal, np.inf if np.isnan(noise) else noise, cosine, agreement)


def _dot(x: NDArray[np.float64], y: NDArray[np.float64]) -> Any:
    return np.einsum("i,i", x, y)  # Not BLAS, whose threads would compete with the workers.
