"""Single samples, grouped for a model that was exported for batches of a fixed size."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import open_session, with_content
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.datasets.source import Sample, Source
from calispan.tasks.datasets.wrapping import SAME_SHARE, Wrapping
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import BadSampleError


@dataclass(frozen=True, eq=False)
class Grouped(Wrapping):
    """Each of its samples is one batch. The last one is filled up from the start."""

    label: str
    count: int
    inputs: tuple[InputSpec, ...]
    inner: Source
    size: int

    @property
    def names(self) -> Collection[str]:
        return self.inner.names

    @property
    def preprocessing(self) -> str:
        return self.inner.preprocessing

    @property
    def decoder(self) -> Any:
        return getattr(self.inner, "decoder", "")

    def rows_of(self, samples: Sequence[int]) -> NDArray[np.int64]:
        """Samples by the places of their rows."""
        starts = np.asarray(samples, np.int64)[:, np.newaxis] * self.size
        return (starts + np.arange(self.size)) % self.inner.count

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        for places in self.rows_of(samples).tolist():
            found = dict(zip(wanted := sorted(set(places)), self.inner.read(wanted), strict=True))
            rows = [found[place] for place in places]
            for place, row in found.items():
                if (shapes := _shapes(row)) != _shapes(rows[0]):
                    raise BadSampleError(
                        f"{self.label}: row {place} has the shapes {shapes}, but row {places[0]} "
                        f"of the same batch has {_shapes(rows[0])}. Give all rows one shape."
                    )
            inputs = zip(self.inputs, *(row.tensors for row in rows), strict=True)
            tensors = [
                np.concatenate(own) if _is_batched(x, self.size) else own[0] for x, *own in inputs
            ]
            yield Sample(tensors, rows[0].file)

    def check_complete(self, samples: Sequence[int]) -> None:
        self.inner.check_complete(np.unique(self.rows_of(samples)).tolist())

    def fed(self, model: Model) -> Collection[str]:
        return [spec.name for spec in self.inputs]

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, inner=self.inner.narrow(np.unique(self.rows_of(samples)).tolist()))


def fixed_batch(model: Model | None) -> int:
    """The length of its first input's first axis, if that could be a batch of several."""
    shape = model.inputs[0].shape if model and model.inputs and not model.keeps_state else ()
    return size if len(shape) > 1 and (size := shape[0] or 0) > 1 else 0


def for_one_row(model: Model) -> Model:
    size = fixed_batch(model)
    inputs = (
        replace(x, shape=(1, *x.shape[1:])) if _is_batched(x, size) else x for x in model.inputs
    )
    return replace(model, inputs=tuple(inputs))


def grouped(rows: Source, model: Model) -> Grouped | None:
    """That axis may also be time, or colour. It is a batch if each row has results of its own."""
    size = fixed_batch(model)
    source = Grouped(rows.label, -(-rows.count // size), model.inputs, rows, size)
    (batch,), session, found = source.read([0]), open_session(with_content(model), Probes()), []
    # The second run has the last row in every place.
    for order in (slice(None), [-1] * size):
        pairs = zip(batch.tensors, model.inputs, strict=True)
        session.run([x[order] if _is_batched(spec, size) else x for x, spec in pairs])
        found.append([x for x in session.outputs() if isinstance(x, np.ndarray)])
    for mixed, alike in zip(*found, strict=True):
        if mixed.shape != alike.shape or not mixed.ndim or len(mixed) % size:
            return None
        mixed, alike = (np.nan_to_num(x.reshape(size, -1).astype(float)) for x in (mixed, alike))
        if not np.allclose(alike, mixed[-1], 0, SAME_SHARE * np.abs(mixed).max(initial=0)):
            return None
    return source


def _is_batched(spec: InputSpec, size: int) -> bool:
    return spec.shape[:1] == (size,)


def _shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in sample.tensors]
