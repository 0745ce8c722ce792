"""Samples stacked along the first axis of arrays: in memory, .npy, .npz, HDF5 or Zarr."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, listing
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec
from calispan.tasks.datasets.conform import adapt, choose_inputs
from calispan.tasks.datasets.source import Sample, Source, fingerprint_files, fingerprint_folder
from calispan.tasks.datasets.stored_arrays import StoredArray, open_arrays
from calispan.tasks.storage.paths import is_folder, is_remote

_READ_BYTES = 2**20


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
        arrays = list(self.arrays.values())
        with nullcontext(arrays) if self.in_memory else open_arrays(arrays) as opened:
            for tensors in zip(*map(_rows, opened, self.inputs, [rows] * len(opened)), strict=True):
                yield Sample(list(map(adapt, tensors, self.specs) if self.specs else tensors))

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        arrays = choose_inputs(self.arrays, model, self.label) if model else self.arrays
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
        for path in filter(is_remote, self.paths()):
            if is_folder(path):
                return fingerprint_folder(path, None, self.inputs)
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
