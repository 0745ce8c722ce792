"""Datasets that are Python objects: read by index in the workers, or once through and spooled."""

import math
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.items import arrays_in, input_names
from calispan.tasks.datasets.source import UNKNOWN_DATA, Sample, Shapes, Source
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import read_range
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import BadSampleError, CalispanError, file_errors, one_line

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
class ItemSource(Source):
    label: str
    count: int
    known_as: str
    members: tuple[InputSpec, ...] = field(default=(), kw_only=True)
    """All the numbers in its first item."""
    inputs: tuple[InputSpec, ...] = field(default=(), kw_only=True)
    specs: tuple[InputSpec, ...] = field(default=(), kw_only=True)

    @property
    def names(self) -> Collection[str]:
        with suppress(BadSampleError):
            return [spec.name for spec in self.members] or list(self._arrays(0))
        return ()

    @property
    def extras(self) -> tuple[InputSpec, ...]:
        return tuple(spec for spec in self.members if spec not in self.inputs)

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        for tensors in self._read([spec.name for spec in self.inputs], samples):
            fits = len(self.specs) == len(tensors)
            yield Sample(list(map(adapt, tensors, self.specs)) if fits else tensors)

    def read_extra(self, name: str, samples: Sequence[int]) -> Iterator[NDArray[Any]]:
        return (values for (values,) in self._read([name], samples))

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        if not model and self.inputs:
            return self
        members = {x: InputSpec(x, y.dtype, y.shape) for x, y in self._arrays(first).items()}
        inputs = tuple(members[name] for name in input_names(members, model, self.label))
        specs = model.inputs if model else ()
        return replace(self, members=tuple(members.values()), inputs=inputs, specs=specs)

    def fed(self, model: Model) -> Collection[str]:
        """Only by name, since what follows the inputs in a tuple is usually a label."""
        return self.names if model.optional_inputs else ()

    def paths(self) -> Iterator[Path]:
        return iter(())

    def fingerprint(self) -> str:
        return self.known_as

    def _read(self, names: Sequence[str], samples: Sequence[int]) -> Iterator[list[NDArray[Any]]]:
        for index in samples:
            arrays = self._arrays(index)
            if lacking := [name for name in names if name not in arrays]:
                raise BadSampleError(
                    f"{self.label}: sample {index} has no numbers as '{lacking[0]}'."
                )
            yield [arrays[name] for name in names]

    def _arrays(self, index: int) -> Arrays:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class IndexedSource(ItemSource):
    items: Any
    transform: Transform | None

    @property
    def sizes_to_see(self) -> int:
        return self.count if isinstance(self.items, list) and not self.transform else 1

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
class SpooledSource(ItemSource):
    """One file holds every item, with its arrays end to end."""

    path: Path
    scratch: object
    """The file lasts as long as this does."""
    layouts: Sequence[Mapping[str, tuple[int, tuple[int, ...], str]]] | Mapping[int, Any]
    """For each item, its arrays' offsets, shapes and types."""

    @property
    def sizes_to_see(self) -> int:
        return self.count

    def shapes(self, count: int) -> list[Shapes]:
        layouts = (self.layouts[item] for item in range(count))
        return [[own[x.name][1] for x in self.inputs if x.name in own] for own in layouts]

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, layouts={sample: self.layouts[sample] for sample in samples})

    def paths(self) -> Iterator[Path]:
        yield self.path

    def _arrays(self, index: int) -> Arrays:
        arrays = {}
        with file_errors(self.path):
            for name, (start, shape, dtype) in self.layouts[index].items():
                content = read_range(self.path, start, math.prod(shape) * np.dtype(dtype).itemsize)
                arrays[name] = np.frombuffer(content, dtype).reshape(shape)
        return arrays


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
