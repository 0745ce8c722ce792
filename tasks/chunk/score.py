"""The task that runs a float model and quantized ones on a chunk, and measures their errors."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import backend_for, open_session, with_content
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.chunk.record import running
from calispan.tasks.chunk.stopping import check_not_stopped
from calispan.tasks.core.errors import CalispanError, plural
from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec
from calispan.tasks.datasets.dataset import Dataset

_REMEDY = "Compare a quantized model with the float model that it was made from."


class Difference(NamedTuple):
    """One tensor in one sample. NaN marks a measure that does not apply."""

    signal: float = np.nan
    noise: float = np.nan
    cosine: float = np.nan
    agreement: float = np.nan


def output_errors(
    chunk: Dataset, reference: Model, models: Sequence[Model]
) -> list[NDArray[np.float64] | CalispanError]:
    """For each model, samples by outputs by `Difference`; or why it does not run."""
    exact = _Runner(reference, reference)
    runners: dict[int, _Runner] = {}
    failures: dict[int, CalispanError] = {}
    errors = np.empty((len(models), len(chunk), len(reference.outputs), len(Difference._fields)))
    for row, sample in enumerate(chunk.load()):
        exact.run(chunk, row, sample.tensors)
        wanted = exact.outputs()
        for position, model in enumerate(models):
            if position in failures:
                continue
            try:
                if not row:
                    runners[position] = _Runner(model, reference)
                runners[position].run(chunk, row, sample.tensors)
            except CalispanError as error:
                failures[position] = error
            else:
                errors[position, row] = list(map(difference, wanted, runners[position].outputs()))
    return [failures.get(position, errors[position]) for position in range(len(models))]


def tensor_errors(chunk: Dataset, reference: Model, model: Model) -> NDArray[np.float64]:
    """Samples by the reference's tensors by (signal, noise); NaN where there is no match."""
    names = [tensor.name for tensor in reference.tensors]
    unique = {name for name, count in Counter(names).items() if name and count == 1}
    exact, runner = (_Runner(each, reference, unique) for each in (reference, model))
    errors = np.full((len(chunk), len(names), 2), np.nan)
    for row, sample in enumerate(chunk.load()):
        for each in (exact, runner):
            each.run(chunk, row, sample.tensors)
        for column, name in enumerate(names):
            if name in runner.columns:
                errors[row, column] = difference(exact.tensor(name), runner.tensor(name))[:2]
    return errors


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


class _Runner:
    """Runs a model on the reference's inputs, and gives outputs in the reference's order."""

    def __init__(self, model: Model, reference: Model, names: Collection[str] = ()) -> None:
        self._model = model
        ours, theirs = ([spec.name for spec in each.inputs] for each in (model, reference))
        self._inputs = _order(ours, theirs, "input", model, reference)
        self._outputs = _order(reference.outputs, model.outputs, "output", reference, model)
        for spec, position in zip(model.inputs, self._inputs, strict=True):
            _check_same_shape(spec, reference.inputs[position], model, reference)
        kinds = [reference.inputs[position].dtype.kind for position in self._inputs]
        floats = [i for i, kind in enumerate(kinds) if kind == "f"]
        view = backend_for(model.format).float_view(with_content(model), floats, names)
        self.columns = view.columns
        self._session = open_session(view.loaded, Probes(frozenset(view.columns.values())))

    def run(self, chunk: Dataset, row: int, inputs: Sequence[NDArray[Any]]) -> None:
        check_not_stopped()
        with running(self._model, chunk, chunk.samples[row]):
            self._session.run([inputs[position] for position in self._inputs])

    def outputs(self) -> list[NDArray[Any]]:
        outputs = self._session.outputs()
        return [np.asarray(outputs[position]) for position in self._outputs]

    def tensor(self, name: str) -> NDArray[Any]:
        return self._session.tensor(self.columns[name])


def _check_same_shape(ours: InputSpec, theirs: InputSpec, model: Model, reference: Model) -> None:
    """LiteRT would resize the input without a word, and score a network that never existed."""
    axes = zip(ours.shape, theirs.shape, strict=False)
    if len(ours.shape) != len(theirs.shape) or any(a and b and a != b for a, b in axes):
        raise CalispanError(
            f"{model.label} takes {ours.shape_text}, but {reference.label} takes "
            f"{theirs.shape_text}. {_REMEDY}"
        )


def _order(
    wanted: Sequence[str], given: Sequence[str], noun: str, first: Model, second: Model
) -> list[int]:
    """Where `given` has each of `wanted`: by name if the names are the same, else by position."""
    if len(wanted) != len(given):
        raise CalispanError(
            f"{first.label} has {plural(len(wanted), noun)}, but {second.label} has {len(given)}. "
            + _REMEDY
        )
    by_name = set(wanted) == set(given) and len(set(given)) == len(given)
    return [given.index(name) if by_name else i for i, name in enumerate(wanted)]
