"""Run a quantized model in its float model's place."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import runtime_for
from calispan.tasks.backends.protocol import PLAINLY, Probes
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.source import Sample
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.inference.crash_isolation import check_survives
from calispan.tasks.inference.sampling import as_array, running
from calispan.tasks.inference.streams import Carrier
from calispan.tasks.inference.viewer import Viewer
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, plural
from calispan.tasks.support.stopping import check_not_stopped

_REMEDY = "Compare a quantized model with the float model that it was made from."


class Runner:
    """Runs a model on the reference's inputs, and gives outputs in the reference's order."""

    def __init__(
        self,
        bench: Workbench,
        model: Model,
        reference: Model,
        names: Collection[str],
        how: Probes = PLAINLY,
    ) -> None:
        self._model, self._guarded = model, model.digest != reference.digest
        self._how = how._replace(
            as_stored=self._guarded, plain_kernels=how.plain_kernels and self._guarded
        )
        self._once = partial(bench.once, model.digest, model.entry, frozenset(names))
        ours, theirs = ([spec.name for spec in each.inputs] for each in (model, reference))
        self._inputs = _order(ours, theirs, "input", model, reference)
        self._outputs = _order(reference.outputs, model.outputs, "output", reference, model)
        for spec, position in zip(model.inputs, self._inputs, strict=True):
            _check_same_shape(spec, reference.inputs[position], model, reference)
        kinds = [reference.inputs[position].dtype.kind for position in self._inputs]
        floats = [i for i, kind in enumerate(kinds) if kind == "f"]
        view = partial(runtime_for(model.format).float_view, bench.loaded(model), floats, names)
        self._view = self._once("view", work=view)
        self.columns = self._view.columns
        self._viewer: Viewer | None = None
        self._carrier = Carrier(reference)

    def run(self, chunk: Dataset, index: int, sample: Sample) -> Self:
        check_not_stopped()
        given = self._carrier.inputs(sample, self)
        inputs = [given[position] for position in self._inputs]
        if not self._viewer:
            if self._guarded and runtime_for(self._model.format).MAY_ABORT:
                check = partial(check_survives, self._view.loaded, inputs, self._how)
                self._once("survives", work=check)
            self._viewer = Viewer(self._view.loaded, self.columns.values(), self._how)
        with running(self._model, chunk, index, not self._guarded):
            self._viewer.run(inputs)
        return self

    def outputs(self, more: Sequence[str] = ()) -> list[NDArray[Any]]:
        """The model's own, and then these tensors. One that it lacks is empty."""
        assert self._viewer
        found = self._viewer.outputs()
        inner = (self.tensor(name).copy() if self.saw(name) else np.zeros(0) for name in more)
        return [*(as_array(found[position]) for position in self._outputs), *inner]

    def restart(self) -> None:
        self._viewer = None

    def place_of(self, output: int) -> int:
        """Where the model itself has that output of the reference."""
        return self._outputs[output]

    def saw(self, name: str) -> bool:
        return bool(self._viewer and name in self.columns and self._viewer.saw(self.columns[name]))

    def tensor(self, name: str) -> NDArray[Any]:
        assert self._viewer
        return self._viewer.tensor(self.columns[name])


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
