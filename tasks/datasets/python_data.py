"""Datasets that are Python objects: read by index in the workers, or once through and spooled."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import BadSampleError, CalispanError, file_errors, one_line
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec
from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.items import arrays_in, input_names, is_batch
from calispan.tasks.datasets.source import UNKNOWN_DATA, Sample, Source
from calispan.tasks.storage.paths import read_range
from calispan.tasks.storage.scratch import Scratch

Transform = Callable[[Any], Any]
Arrays = dict[str, NDArray[Any]]


def open_python_data(
    data: Any, transform: Transform | None, fingerprint: str | None, limit: int | None
) -> Source:
    label = f"the {type(data).__name__}"
    known = f"given-{fingerprint}" if fingerprint else UNKNOWN_DATA + uuid.uuid4().hex
    # PyTorch's IterableDataset inherits an index that only raises.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not streams:
        source: Source = IndexedSource(label, len(data), known, data, transform)
    elif isinstance(data, Iterable):
        items = islice(data, limit)  # It may have no end.
        source = _spooled(
            label, known, map(arrays_in, map(transform, items) if transform else items)
        )
    else:
        raise CalispanError(
            f"{label.capitalize()} is no data. Give a path, arrays, or something that has a length "
            "and an index, or that can be iterated."
        )
    if not source.count:
        raise CalispanError(
            f"{label.capitalize()} has no samples. A generator can be read only once."
        )
    return source


@dataclass(frozen=True, eq=False)
class _ItemSource(Source):
    label: str
    count: int
    known_as: str

    def paths(self) -> Iterator[Path]:
        return iter(())

    def fingerprint(self) -> str:
        return self.known_as

    def _sample(
        self, index: int, arrays: Arrays, names: Sequence[str], specs: Sequence[InputSpec]
    ) -> Sample:
        if lacking := [name for name in names if name not in arrays]:
            raise BadSampleError(f"{self.label}: sample {index} has no numbers as '{lacking[0]}'.")
        tensors = [arrays[name] for name in names]
        return Sample(list(map(adapt, tensors, specs)) if len(specs) == len(names) else tensors)


@dataclass(frozen=True, eq=False)
class IndexedSource(_ItemSource):
    items: Any
    transform: Transform | None
    inputs: tuple[InputSpec, ...] = ()
    specs: tuple[InputSpec, ...] = ()

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        names = [spec.name for spec in self.inputs]
        return (self._sample(i, self._arrays(i), names, self.specs) for i in samples)

    def for_model(self, model: Model | None, first: int = 0) -> Any:
        arrays, specs = self._arrays(first), model.inputs if model else self.specs
        names = (
            input_names(arrays, model, self.label)
            if model or not self.inputs
            else [x.name for x in self.inputs]
        )
        if is_batch([arrays[name].shape for name in names], specs):
            # How many samples there are is known only once every batch has been read.
            items = map(self._arrays, range(self.count))
            return _spooled(self.label, self.known_as, items).for_model(model)
        inputs = tuple(InputSpec(x, arrays[x].dtype, arrays[x].shape) for x in names)
        return replace(self, inputs=inputs, specs=specs)

    def narrow(self, samples: Sequence[int]) -> Self:
        if not isinstance(self.items, list | dict):
            return self
        return replace(self, items={sample: self.items[sample] for sample in samples})

    def _arrays(self, index: int) -> Arrays:
        try:
            item = self.items[int(index)]
            return arrays_in(self.transform(item) if self.transform else item)
        except MemoryError:
            raise
        except Exception as error:  # It is the user's own code.
            reason = f"{type(error).__name__}: {one_line(error)}"
            raise BadSampleError(
                f"{self.label}: reading sample {index} raised {reason}."
            ) from error


@dataclass(frozen=True, eq=False)
class SpooledSource(_ItemSource):
    """One file holds every item, with its arrays end to end."""

    path: Path
    scratch: object
    """The file lasts as long as this does."""
    layouts: Sequence[Mapping[str, tuple[int, tuple[int, ...], str]]] | Mapping[int, Any]
    """For each item, its arrays' offsets, shapes and types."""
    rows: Sequence[tuple[int, int | None]] | Mapping[int, Any] = ()
    """For each sample, its item and, where that is a batch, its row."""
    inputs: tuple[InputSpec, ...] = ()
    specs: tuple[InputSpec, ...] = ()

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        names = [spec.name for spec in self.inputs]
        for sample in samples:
            item, row = self.rows[sample]
            stored = self.layouts[item]
            arrays = {name: self._read(stored[name], row) for name in names if name in stored}
            yield self._sample(sample, arrays, names, self.specs)

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        if not model and self.inputs:
            return self
        names, specs = (
            input_names(self.layouts[0], model, self.label),
            model.inputs if model else (),
        )
        rows: list[tuple[int, int | None]] = []
        for item in range(len(self.layouts)):
            shapes = [self.layouts[item][name][1] for name in names if name in self.layouts[item]]
            rows += [
                (item, row) for row in (range(shapes[0][0]) if is_batch(shapes, specs) else [None])
            ]
        first_item, skip = self.layouts[0], int(rows[0][1] is not None)
        inputs = tuple(
            InputSpec(x, np.dtype(first_item[x][2]), first_item[x][1][skip:]) for x in names
        )
        return replace(self, count=len(rows), rows=rows, inputs=inputs, specs=specs)

    def narrow(self, samples: Sequence[int]) -> Self:
        rows = {sample: self.rows[sample] for sample in samples}
        return replace(self, rows=rows, layouts={x: self.layouts[x] for x, _ in rows.values()})

    def paths(self) -> Iterator[Path]:
        yield self.path

    def _read(self, layout: Any, row: int | None) -> NDArray[Any]:
        start, shape, dtype = layout
        shape = shape if row is None else shape[1:]
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        with file_errors(self.path):
            content = read_range(self.path, start + size * (row or 0), size)
        return np.frombuffer(content, dtype).reshape(shape)


def _spooled(label: str, known_as: str, items: Iterable[Arrays]) -> SpooledSource:
    scratch, layouts = Scratch(), []
    path = scratch.folder / "items"
    with path.open("wb") as file:
        for arrays in items:
            layout = {}
            for name, values in arrays.items():
                layout[name] = file.tell(), values.shape, values.dtype.str
                with file_errors(path, "write"):
                    file.write(values.tobytes())
            layouts.append(layout)
    return SpooledSource(label, len(layouts), known_as, path, scratch, layouts)
