"""Samples stacked along the first axis of arrays: in memory, .npy, .npz, HDF5 or Zarr."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, listing
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec
from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.source import Sample, Source, fingerprint_files
from calispan.tasks.datasets.stored_arrays import StoredArray

_READ_BYTES = 2**20
_POSITIONAL = re.compile(r"(arr_)?\d+")


@dataclass(frozen=True, eq=False)
class ArraySource(Source):
    label: str
    arrays: Mapping[str, Any]
    """Each is a StoredArray, or a NumPy or Dask array."""
    count: int = 0
    inputs: tuple[InputSpec, ...] = ()
    specs: tuple[InputSpec, ...] = ()
    held: Sequence[int] | None = None
    """In a task's copy of arrays in memory, the samples that their rows are."""

    @property
    def in_memory(self) -> bool:
        return not any(isinstance(array, StoredArray) for array in self.arrays.values())

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        rows = samples if self.held is None else np.searchsorted(self.held, samples).tolist()
        with ExitStack() as stack:
            opened = [
                array if self.in_memory else stack.enter_context(array.open())
                for array in self.arrays.values()
            ]
            for tensors in zip(*map(_rows, opened, self.inputs, [rows] * len(opened)), strict=True):
                yield Sample(list(map(adapt, tensors, self.specs) if self.specs else tensors))

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        arrays = self._choose(model) if model else self.arrays
        for name, array in arrays.items():
            if (
                array.dtype.kind not in "biufc"
                or not array.shape
                or not np.all(np.isfinite(array.shape))
            ):
                raise CalispanError(
                    f"{self.label}: '{name}' is {array.dtype} {array.shape}. Expected numbers of a "
                    "known shape, with samples along the first axis."
                )
        counts = {array.shape[0] for array in arrays.values()}
        if len(counts) != 1 or 0 in counts:
            found = listing(f"'{name}' has {array.shape[0]}" for name, array in arrays.items())
            raise CalispanError(
                f"{self.label}: every array needs the same number of samples, at least one, but "
                f"{found or 'there is no array'}. Choose the inputs with --model or --group."
            )
        inputs = tuple(
            InputSpec(name, array.dtype.newbyteorder("="), tuple(array.shape[1:]))
            for name, array in arrays.items()
        )
        specs = model.inputs if model else ()
        return replace(self, arrays=arrays, count=counts.pop(), inputs=inputs, specs=specs)

    def _choose(self, model: Model) -> Mapping[str, Any]:
        """The arrays that are the model's inputs, in its order. Others, such as labels, go."""
        for spell in (str, _short_name):
            by_name = {spell(name): name for name in self.arrays}
            names = [by_name.get(spell(spec.name)) for spec in model.inputs]
            if None not in names and len(set(names)) == len(names):
                return {name: self.arrays[name] for name in names if name is not None}
        if len(self.arrays) == 1:
            return self.arrays
        if all(map(_POSITIONAL.fullmatch, self.arrays)):
            return dict(sorted(self.arrays.items(), key=lambda item: (len(item[0]), item[0])))
        raise CalispanError(
            f"{self.label}: holds {listing(self.arrays)}, but the inputs of {model.label} are "
            f"{listing(spec.name for spec in model.inputs)}. Name the arrays after the inputs, "
            "or choose one with --group."
        )

    def narrow(self, samples: Sequence[int]) -> Self:
        if not all(isinstance(array, np.ndarray) for array in self.arrays.values()):
            return self
        return self.holding(samples, [take(array, samples) for array in self.arrays.values()])

    def holding(self, samples: Sequence[int], blocks: Sequence[Any]) -> Self:
        return replace(self, arrays=dict(zip(self.arrays, blocks, strict=True)), held=samples)

    def paths(self) -> Iterator[Path]:
        if not self.in_memory:
            yield next(iter(self.arrays.values())).path

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in self.arrays.values() if self.in_memory else ():
            if isinstance(array, np.ndarray):
                for block in np.array_split(array, 1 + array.nbytes // _READ_BYTES):
                    digest.update(block.tobytes())
            else:
                digest.update(array.name.encode())  # A Dask array's name is a token of its graph.
        files = [
            file
            for path in self.paths()
            for file in (sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path])
        ]
        return fingerprint_files(files, self.inputs, digest.hexdigest())


def take(array: Any, samples: Sequence[int]) -> Any:
    """These rising rows; as a view where they have no gaps."""
    whole = samples[-1] - samples[0] + 1 == len(samples)
    return array[samples[0] : samples[-1] + 1] if whole else array[np.asarray(samples)]


def _rows(array: Any, spec: InputSpec, rows: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Read a block at a time, in whole stored chunks, so that each is decompressed once."""
    stored = int(np.max((getattr(array, "chunks", None) or [1])[0]))
    step = stored * math.ceil(_READ_BYTES / (1 + stored * spec.nbytes))
    start = stop = 0
    block = np.empty(0)
    for row in rows:
        if row >= stop:
            start, stop = row, min((row // step + 1) * step, rows[-1] + 1)
            block = np.ascontiguousarray(array[start:stop], spec.dtype)
        yield block[row - start, ...]


def _short_name(name: str) -> str:
    """Converters name a signature's input "x" as the tensor "serving_default_x:0"."""
    return re.sub(r"^serving_default_|:\d+$", "", name).casefold()
