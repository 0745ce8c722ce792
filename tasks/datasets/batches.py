"""Data that comes in batches, read as the samples in them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import open_session, with_content
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.source import Sample, Shapes, Source
from calispan.tasks.datasets.wrapping import SAME_SHARE, Wrapping
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError


@dataclass(frozen=True, eq=False)
class Unbatched(Wrapping):
    label: str
    count: int
    inputs: tuple[InputSpec, ...]
    inner: Source
    sizes: NDArray[np.int64]
    """How many samples each of its items holds, or 0 for one that is a sample as it is."""
    specs: tuple[InputSpec, ...]

    @property
    def names(self) -> Collection[str]:
        return self.inner.names

    @property
    def extras(self) -> tuple[InputSpec, ...]:
        return tuple(replace(x, shape=x.shape[bool(self.sizes[0]) :]) for x in self.inner.extras)

    @property
    def stream_starts(self) -> Sequence[int]:
        return list(np.append(0, np.maximum(self.sizes, 1).cumsum()[:-1]).tolist())

    def items_of(self, samples: Sequence[int]) -> Sequence[int]:
        return self.inner.items_of(self._places(samples)[0].tolist())

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        for (tensors, file, _), row in self._rows(samples, self.inner.read):
            yield Sample(
                [adapt(x[row], spec) for x, spec in zip(tensors, self.specs, strict=True)], file
            )

    def read_extra(self, name: str, samples: Sequence[int]) -> Iterator[NDArray[Any]]:
        found = self._rows(samples, lambda items: self.inner.read_extra(name, items))
        return (values[row] if values.ndim else values for values, row in found)

    def check_complete(self, samples: Sequence[int]) -> None:
        self.inner.check_complete(np.unique(self._places(samples)[0]).tolist())

    def fed(self, model: Model) -> Collection[str]:
        return [spec.name for spec in self.specs]

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        return replace(self, specs=model.inputs) if model else self

    def narrow(self, samples: Sequence[int]) -> Self:
        items = np.unique(self._places(samples)[0]).tolist()
        return replace(self, inner=self.inner.narrow(items))

    def _places(self, samples: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each sample's item, and its row there."""
        starts = np.append(0, np.maximum(self.sizes, 1).cumsum())
        items = np.searchsorted(starts, samples, side="right") - 1
        return items, samples - starts[items]

    def _rows(
        self, samples: Sequence[int], read: Callable[[list[int]], Iterator[Any]]
    ) -> Iterator[tuple[Any, Any]]:
        items, rows = self._places(samples)
        wanted = np.unique(items).tolist()
        for item, found in zip(wanted, read(wanted), strict=True):
            for row in rows[items == item].tolist():
                yield found, (row, ...) if self.sizes[item] else ...


def unbatched(source: Source, model: Model | None, any_sizes: bool) -> Source:
    """The source itself, unless its items are batches.

    Without `any_sizes`, they must be as a loader makes them: all of one size, but for the last.
    """
    if not model or source.raw or source.preprocessing or isinstance(source, Unbatched):
        return source
    specs = model.for_data.inputs
    first = source.shapes(source.sizes_to_see)
    item = next((i for i, shapes in enumerate(first) if _batch_size(shapes, specs)), None)
    if item is None:
        return source
    fits = all(spec.accepts(shape) for spec, shape in zip(specs, first[item], strict=True))
    if fits and not (_takes_steps if model.feedback else _takes_batches)(model, source, item):
        return source
    sizes = np.array([_batch_size(shapes, specs) for shapes in source.shapes(source.count)])
    if not (any_sizes or model.streams) and (
        sizes[-1] > sizes[0] or (sizes[:-1] != sizes[0]).any()
    ):
        return source
    inputs = tuple(replace(x, shape=x.shape[bool(sizes[0]) :]) for x in source.inputs)
    return Unbatched(source.label, int(np.maximum(sizes, 1).sum()), inputs, source, sizes, specs)


def holds_batches(source: Source, model: Model | None) -> bool:
    """Whether its first item has the shape of one."""
    if not model or source.raw or source.preprocessing:
        return False
    return bool(_batch_size(source.shapes(1)[0], model.inputs))


def _batch_size(shapes: Shapes, specs: Sequence[InputSpec]) -> int:
    """How many samples tensors of these shapes could hold, or 0 if only one."""
    if len(shapes) != len(specs) or len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        return 0
    pairs = list(zip(shapes, specs, strict=True))
    rows_fit = all(spec.accepts(x[1:]) or spec.accepts((1, *x[1:])) for x, spec in pairs)
    lacks_axis = all(spec.accepts((1, *x)) for x, spec in pairs)
    signal = all(
        len(spec.shape) == 1 and spec.dtype.kind == "f" and spec.accepts(x) for x, spec in pairs
    )
    return shapes[0][0] if rows_fit and not lacks_axis and not signal and shapes[0][0] > 1 else 0


def _takes_batches(model: Model, source: Source, item: int) -> bool:
    """A first axis of any length may also be time. It is a batch if rows give the same alone."""
    if model.keeps_state:
        return False
    try:
        (batch,), session = source.read([item]), open_session(with_content(model), Probes())
        found = []
        for rows in (slice(None), slice(1), slice(-1, None)):
            session.run([np.ascontiguousarray(tensor[rows]) for tensor in batch.tensors])
            found.append([x for x in session.outputs() if isinstance(x, np.ndarray)])
    except (RuntimeError, ValueError, CalispanError):
        return False
    size = len(batch.tensors[0])
    return all(_agree(size, *outputs) for outputs in zip(*found, strict=True))


def _takes_steps(model: Model, source: Source, item: int) -> bool:
    """Whether its rows are a stream's steps. A model that takes them as time gives one state."""
    try:
        (rows,), session = source.read([item]), open_session(with_content(model), Probes())
        tensors = list(rows.tensors)
        for place in sorted(place for _, place in model.feedback):
            tensors.insert(
                place, np.zeros(model.inputs[place].unit_shape, model.inputs[place].dtype)
            )
        session.run(tensors)
    except (RuntimeError, ValueError, CalispanError):
        return True
    return any(session.outputs()[x].shape != tensors[y].shape for x, y in model.feedback)


def _agree(size: int, together: NDArray[Any], first: NDArray[Any], last: NDArray[Any]) -> bool:
    if together.shape[:1] != (size,) or not first.size == last.size == together.size // size:
        return False
    wanted = np.stack([together[0], together[-1]]).astype(float).ravel()
    alone = np.concatenate([first.ravel(), last.ravel()])
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return bool(np.allclose(wanted, alone, 0, SAME_SHARE * largest, equal_nan=True))
