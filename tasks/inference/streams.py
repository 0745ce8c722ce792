"""Carry a model's state from one sample of a stream to the next."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from calispan.tasks.datasets.source import Sample
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError


class Running(Protocol):
    def outputs(self) -> Sequence[Any]:
        """Those of the last run."""

    def restart(self) -> None:
        """Forget the state that is inside the runtime."""


class Carrier:
    """Each model has its own, so that a quantized one goes on from its own errors."""

    def __init__(self, model: Model) -> None:
        self._model, self._has_run = model, False

    def inputs(self, sample: Sample, runner: Running) -> list[NDArray[Any]]:
        """For the next run. A stream's first sample keeps its zeros."""
        model, tensors, had_run = self._model, sample.tensors, self._has_run
        self._has_run = True
        if sample.starts and had_run and model.streams_inside:
            runner.restart()
        if sample.starts or not had_run or not model.feedback:
            return tensors
        outputs, tensors = runner.outputs(), list(tensors)
        for output, place in model.feedback:
            spec, values = model.inputs[place], outputs[output]
            if not spec.accepts(values.shape) or values.dtype.kind != spec.dtype.kind:
                raise CalispanError(
                    f"{model.label}: the output {model.outputs[output]} is {values.dtype} "
                    f"{values.shape}, but the input {spec.name} takes {spec}. Check --feed-back."
                )
            tensors[place] = values.astype(spec.dtype)
        return tensors
