"""The task that runs a float model and quantized ones on a chunk, and measures their errors."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends.protocol import PLAINLY, Probes
from calispan.tasks.core.differences import difference, part_sums
from calispan.tasks.core.divergence import token_sums
from calispan.tasks.core.scores import Measure, Scores
from calispan.tasks.core.scoring import measure, score, with_language
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.graph.parts import Members, Parts
from calispan.tasks.inference.runner import Runner
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.metrics.whole_set import SetMetric
from calispan.tasks.models.model import Model
from calispan.tasks.models.roles import Language
from calispan.tasks.support.errors import CalispanError, file_errors

Metric = Callable[[int, list[NDArray[Any]]], float]
Shapes = Mapping[str, tuple[int, ...]]


class Criteria(NamedTuple):
    """What outputs are scored by."""

    parts: Sequence[Parts]
    metric: Metric | SetMetric | None = None
    metric_name: str = "metric"
    chance: Metric | None = None
    """What a model that knew nothing would get, where a gate depends on the metric."""
    plain_kernels: bool = False
    """Whether a quantized model does without this processor's fast integer kernels."""
    gates: bool = False
    """Whether a bar depends on the metric."""
    language: Language | None = None


def by_chance(metric: Metric, sample: int, outputs: list[NDArray[Any]]) -> float:
    """The metric of outputs whose values have been shuffled and shrunk, or else changed."""
    random = np.random.default_rng(sample)

    def scrambled(values: NDArray[Any]) -> NDArray[Any]:
        if values.size == 1:
            return np.asarray(1 - values if 0 <= values.item() <= 1 else -values, values.dtype)
        mixed = random.permutation(values.ravel()).reshape(values.shape)
        return mixed / 2 if values.dtype.kind == "f" else mixed

    try:
        return float(metric(sample, list(map(scrambled, outputs))))
    except Exception:  # It is the user's own code, and need not take such outputs.
        return np.nan


def output_errors(
    reference: Model,
    models: Sequence[Model],
    criteria: Criteria,
    cache: Path | None,
    bench: Workbench,
    rows: range,
    chunk: Dataset,
) -> Arrays:
    """Arrays by sample, under each model's number. Or "failure/<number>", which says why not.

    The float model's outputs are kept in the folder `cache`, so that it runs only once.
    """
    found: dict[str, list[Any]] = defaultdict(list)
    files = {x: cache / f"{reference.entry}-{x}" for x in chunk.samples} if cache else {}
    with ExitStack() as stack:
        inner = [parts.output for parts in criteria.parts[len(reference.outputs) :]]
        exact, names = None, _varying(reference, criteria).union(inner)
        if not files or not all(map(Path.exists, files.values())):
            exact = stack.enter_context(_borrowed(bench, reference, reference, names))
        runners: dict[int, Runner] = {}
        how, placed = Probes(plain_kernels=criteria.plain_kernels), _placing(criteria.parts)
        for index, sample, counts in chunk.in_order():
            if exact:
                exact.run(chunk, index, sample)
            outputs = {}
            for n, model in enumerate(models):
                try:
                    if f"failure/{n}" not in found:
                        if n not in runners:
                            runner = _borrowed(bench, model, reference, inner, how)
                            runners[n] = stack.enter_context(runner)
                        runners[n].run(chunk, index, sample)
                        outputs[n] = partial(runners[n].outputs, inner)
                except CalispanError as error:
                    found[f"failure/{n}"].append(str(error))
            if counts:
                wanted, shapes = _float_outputs(exact, inner, files.get(index))
                members = placed(tuple(x.shape for x in wanted), tuple(shapes.items()))
                for name, value in _measures(
                    criteria,
                    index,
                    sample.tensors,
                    wanted,
                    members,
                    outputs,
                    len(reference.outputs),
                ):
                    found[name].append(value)
    return {name: _as_array(name, values) for name, values in found.items()}


def _as_array(name: str, values: list[Any]) -> NDArray[Any]:
    """Predictions can be anything."""
    return np.fromiter(values, object) if name.startswith("predicted") else np.array(values)


def _placing(parts: Sequence[Parts]) -> Callable[..., list[list[Members]]]:
    """From the shapes of a sample's outputs and inner tensors, to the part of each value."""

    @lru_cache(1)
    def placed(outputs: Any, inner: Any) -> list[list[Members]]:
        pairs = zip(parts, outputs, strict=True)
        return [x.members(shape, {**x.on_the_way, **dict(inner)}.get) for x, shape in pairs]

    return placed


def _float_outputs(
    exact: Runner | None, inner: Sequence[str], file: Path | None
) -> tuple[list[NDArray[Any]], Shapes]:
    """With the shapes of the tensors that it exposes."""
    if not exact:
        assert file
        with file_errors(file), file.open("rb") as stream:
            known: tuple[list[NDArray[Any]], Shapes] = pickle.load(stream)
        return known
    found = (
        exact.outputs(inner),
        {x: exact.tensor(x).shape for x in filter(exact.saw, exact.columns)},
    )
    if file:
        with file_errors(file, "write"), file.open("wb") as stream:
            pickle.dump(found, stream, pickle.HIGHEST_PROTOCOL)
    return found


def _measures(
    criteria: Criteria,
    index: int,
    inputs: Sequence[NDArray[Any]],
    wanted: list[NDArray[Any]],
    members: Sequence[Sequence[Members]],
    models: Mapping[int, Callable[[], list[NDArray[Any]]]],
    own: int,
) -> Iterator[tuple[str, Any]]:
    """The first `own` tensors are the model's outputs, and the others go into its selections."""
    if isinstance(metric := criteria.metric, SetMetric):
        yield from (("sample", index), ("predicted", metric.predict(_copies(wanted[:own]))))
    elif metric:
        yield "metric", _measured(metric, index, wanted[:own])
        yield (
            "chance",
            _measured(criteria.chance, index, wanted[:own]) if criteria.chance else np.nan,
        )
    for n, read in models.items():
        outputs = read()
        errors = list(map(difference, wanted, outputs, (x.selection for x in criteria.parts)))
        yield f"errors/{n}", errors
        for i, parts in enumerate(criteria.parts):
            sums = part_sums(wanted[i], outputs[i], errors[i], members[i], len(parts.labels))
            yield f"parts/{n}/{i}", sums
        if language := criteria.language:
            logits, mask = language.logits, None if language.mask is None else inputs[language.mask]
            yield (
                f"tokens/{n}",
                token_sums(wanted[logits], outputs[logits], inputs[language.ids], mask),
            )
        usable = not any(error.misshapen for error in errors)
        if isinstance(metric, SetMetric):
            yield f"predicted/{n}", metric.predict(_copies(outputs[:own])) if usable else None
        elif metric:
            yield f"metric/{n}", _measured(metric, index, outputs[:own]) if usable else np.nan


def output_scores(
    criteria: Criteria, models: int, parts: Iterable[Arrays]
) -> list[Scores | CalispanError]:
    whole = concatenated(parts)

    def scores(n: int) -> Scores | CalispanError:
        if f"failure/{n}" in whole:
            return CalispanError(str(whole[f"failure/{n}"][0]))
        metric: Measure | None
        if isinstance(criteria.metric, SetMetric):
            exact, found = (list(whole[name]) for name in ("predicted", f"predicted/{n}"))
            metric = criteria.metric.measure(whole["sample"], exact, found, criteria.gates)
        else:
            values = (whole[name] for name in ("metric", f"metric/{n}", "chance"))
            metric = measure(criteria.metric_name, *values) if criteria.metric else None
        language = criteria.language
        judged = [
            i for i in range(len(criteria.parts)) if not language or i not in language.presents
        ]
        sums, layouts = (
            [whole[f"parts/{n}/{i}"] for i in judged],
            [criteria.parts[i] for i in judged],
        )
        own = score(whole[f"errors/{n}"][:, judged], sums, layouts, metric)
        if not language:
            return own
        return with_language(own, criteria.parts[language.logits].output, whole[f"tokens/{n}"])

    return list(map(scores, range(models)))


def _measured(metric: Metric, sample: int, outputs: list[NDArray[Any]]) -> float:
    return float(metric(int(sample), _copies(outputs)))


def _copies(outputs: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """The user's code may change them."""
    return [values.copy() for values in outputs]


def _varying(reference: Model, criteria: Criteria) -> set[str]:
    """The tensors whose shapes must be read in each run. Exposing them can cost speed."""
    dynamic = any(None in spec.shape for spec in reference.inputs)
    shapes = (item for parts in criteria.parts for item in parts.on_the_way.items())
    return {name for name, shape in shapes if dynamic or shape is None or None in shape}


def tensor_errors(
    reference: Model, model: Model, bench: Workbench, rows: range, chunk: Dataset
) -> Arrays:
    """Samples by the reference's tensors by (signal, noise); NaN where there is no match."""
    names = [tensor.name for tensor in reference.tensors]
    unique = {name for name, count in Counter(names).items() if name and count == 1}
    errors = np.full((len(chunk), len(names), 2), np.nan)
    how = Probes(thin=model.format == reference.format)  # Formats thin in their own ways.
    with (
        _borrowed(bench, reference, reference, unique, how) as exact,
        _borrowed(bench, model, reference, unique, how) as runner,
    ):
        row = -1
        for index, sample, counts in chunk.in_order():
            for each in (exact, runner):
                each.run(chunk, index, sample)
            row += counts
            for column, name in enumerate(names if counts else ()):
                if runner.saw(name) and exact.saw(name):
                    errors[row, column] = difference(exact.tensor(name), runner.tensor(name))[:2]
    return {"errors": errors}


def concatenated(parts: Iterable[Arrays]) -> Arrays:
    pieces = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            pieces[name].append(values)
    return {name: np.concatenate(each) for name, each in pieces.items()}


def _borrowed(
    bench: Workbench,
    model: Model,
    reference: Model,
    names: Collection[str] = (),
    how: Probes = PLAINLY,
) -> AbstractContextManager[Runner]:
    build = partial(Runner, bench, model, reference, names, how)
    return bench.borrowed(
        (model.digest, model.entry, frozenset(names), how.thin), build, reference.streams_inside
    )
