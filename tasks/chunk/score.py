"""The task that runs a float model and quantized ones on a chunk, and measures their errors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.chunk.differences import difference, part_sums
from calispan.tasks.chunk.runner import Runner
from calispan.tasks.chunk.workbench import Workbench
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.model import Model
from calispan.tasks.core.parts import Parts
from calispan.tasks.core.scores import Measure, Scores, score
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset

Metric = Callable[[int, list[NDArray[Any]]], float]


class Judge(NamedTuple):
    """What outputs are scored by."""

    parts: Sequence[Parts]
    metric: Metric | None = None
    metric_name: str = "metric"


def output_errors(
    reference: Model,
    models: Sequence[Model],
    judge: Judge,
    bench: Workbench,
    rows: range,
    chunk: Dataset,
) -> Arrays:
    """Arrays by sample, under each model's number. Or "failure/<number>", which says why not."""
    found: dict[str, list[Any]] = defaultdict(list)
    with ExitStack() as stack:
        exact = stack.enter_context(
            _borrowed(bench, reference, reference, _varying(reference, judge))
        )
        runners: dict[int, Runner] = {}
        for row, sample in enumerate(chunk.load()):
            wanted = exact.run(chunk, row, sample.tensors).outputs()
            members = [
                parts.members(values.shape, partial(_shape, exact, parts))
                for parts, values in zip(judge.parts, wanted, strict=True)
            ]
            if judge.metric:
                found["metric"].append(_measured(judge.metric, chunk.samples[row], wanted))
            for n, model in enumerate(models):
                if f"failure/{n}" in found:
                    continue
                try:
                    if n not in runners:
                        runners[n] = stack.enter_context(_borrowed(bench, model, reference))
                    outputs = runners[n].run(chunk, row, sample.tensors).outputs()
                except CalispanError as error:
                    found[f"failure/{n}"].append(str(error))
                    continue
                errors = list(map(difference, wanted, outputs))
                found[f"errors/{n}"].append(errors)
                for i, parts in enumerate(judge.parts):
                    sums = part_sums(
                        wanted[i], outputs[i], errors[i], members[i], len(parts.labels)
                    )
                    found[f"parts/{n}/{i}"].append(sums)
                if judge.metric:
                    usable = not any(error.misshapen for error in errors)
                    value = (
                        _measured(judge.metric, chunk.samples[row], outputs) if usable else np.nan
                    )
                    found[f"metric/{n}"].append(value)
    return {name: np.array(values) for name, values in found.items()}


def output_scores(
    judge: Judge, models: int, parts: Iterable[Arrays]
) -> list[Scores | CalispanError]:
    whole = concatenated(parts)

    def scores(n: int) -> Scores | CalispanError:
        if f"failure/{n}" in whole:
            return CalispanError(str(whole[f"failure/{n}"][0]))
        measure = None
        if judge.metric:
            means = (float(whole[name].mean()) for name in ("metric", f"metric/{n}"))
            measure = Measure(judge.metric_name, *means)
        sums = [whole[f"parts/{n}/{i}"] for i in range(len(judge.parts))]
        return score(whole[f"errors/{n}"], sums, judge.parts, measure)

    return list(map(scores, range(models)))


def _measured(metric: Metric, sample: int, outputs: list[NDArray[Any]]) -> float:
    return float(metric(int(sample), [values.copy() for values in outputs]))


def _varying(reference: Model, judge: Judge) -> set[str]:
    """The tensors whose shapes must be read in each run. Exposing them can cost speed."""
    dynamic = any(None in spec.shape for spec in reference.inputs)
    shapes = (item for parts in judge.parts for item in parts.on_the_way.items())
    return {name for name, shape in shapes if dynamic or shape is None or None in shape}


def _shape(exact: Runner, parts: Parts, name: str) -> Any:
    return exact.tensor(name).shape if name in exact.columns else parts.on_the_way[name]


def tensor_errors(
    reference: Model, model: Model, centred: bool, bench: Workbench, rows: range, chunk: Dataset
) -> Arrays:
    """Samples by the reference's tensors by (signal, noise); NaN where there is no match.

    With `centred`, the signal is only what changes from the sample before. A large offset then
    cannot make a tensor look precise.
    """
    names = [tensor.name for tensor in reference.tensors]
    unique = {name for name, count in Counter(names).items() if name and count == 1}
    errors = np.full((len(chunk), len(names), 2), np.nan)
    before: dict[str, NDArray[Any]] = {}
    with (
        _borrowed(bench, reference, reference, unique) as exact,
        _borrowed(bench, model, reference, unique) as runner,
    ):
        for row, sample in enumerate(chunk.load()):
            for each in (exact, runner):
                each.run(chunk, row, sample.tensors)
            for column, name in enumerate(names):
                if runner.saw(name) and exact.saw(name):
                    wanted = exact.tensor(name).copy()
                    errors[row, column] = difference(wanted, runner.tensor(name))[:2]
                    if centred:
                        errors[row, column, 0] = _variation(wanted, before.get(name))
                        before[name] = wanted
    return {"errors": errors}


def _variation(values: NDArray[Any], before: NDArray[Any] | None) -> float:
    if before is not None and before.shape == values.shape:
        return difference(values, before).noise / 2
    return 0.0 if before is None else difference(values, np.full_like(values, values.mean())).noise


def concatenated(parts: Iterable[Arrays]) -> Arrays:
    pieces = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            pieces[name].append(values)
    return {name: np.concatenate(each) for name, each in pieces.items()}


def _borrowed(
    bench: Workbench, model: Model, reference: Model, names: Collection[str] = ()
) -> AbstractContextManager[Runner]:
    build = partial(Runner, bench, model, reference, names)
    return bench.borrowed((model.digest, model.entry, frozenset(names)), build)
