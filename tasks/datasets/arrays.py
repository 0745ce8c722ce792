"""Samples stacked along the first axis of arrays: in memory, .npy, .npz, HDF5 or Zarr."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.selection import index_spans
from calispan.tasks.datasets.conform import adapt, choose_inputs
from calispan.tasks.datasets.source import (
    BY_CONTENT,
    SPARSE_REMEDY,
    Sample,
    Shapes,
    Source,
    fingerprint_files,
    fingerprint_folder,
    stamp_files,
)
from calispan.tasks.datasets.stored_arrays import StoredArray, missing_rows, open_arrays
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import files_under, is_folder, is_remote
from calispan.tasks.support.errors import (
    BadSampleError,
    CalispanError,
    file_errors,
    listing,
    plural,
)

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
    sparse: bool = False
    """Whether what was never stored may be read as the fill value."""
    missing: NDArray[np.bool_] | None = None
    unused: Mapping[str, Any] = field(default_factory=dict)
    """The arrays that the model does not take."""

    @property
    def names(self) -> Collection[str]:
        return [*self.arrays, *self.unused]

    @property
    def extras(self) -> tuple[InputSpec, ...]:
        alike = ((name, x) for name, x in self.unused.items() if x.shape[:1] == (self.count,))
        return tuple(InputSpec(name, x.dtype, tuple(x.shape[1:])) for name, x in alike)

    @property
    def is_lazy(self) -> bool:
        """Whether some are Dask arrays."""
        return self.in_memory and not all(isinstance(x, np.ndarray) for x in self.arrays.values())

    @property
    def in_memory(self) -> bool:
        return not any(isinstance(array, StoredArray) for array in self.arrays.values())

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        rows = self._rows_of(samples)
        arrays = list(self.arrays.values())
        with nullcontext(arrays) if self.in_memory else open_arrays(arrays) as opened:
            found = zip(*map(_rows, opened, self.inputs, [rows] * len(opened)), strict=True)
            for sample, tensors in zip(samples, found, strict=True):
                if self._is_missing(sample, tensors):
                    raise BadSampleError(self._absence([sample]))
                yield Sample(list(map(adapt, tensors, self.specs) if self.specs else tensors))

    def shapes(self, count: int) -> list[Shapes]:
        return [[tuple(array.shape[1:]) for array in self.arrays.values()]] * count

    def read_extra(self, name: str, samples: Sequence[int]) -> Iterator[NDArray[Any]]:
        alone = ArraySource(self.label, {name: self.unused[name]}, sparse=True).for_model(None)
        return (sample.tensors[0] for sample in alone.read(samples))

    def check_complete(self, samples: Sequence[int]) -> None:
        if self.missing is not None and (absent := [x for x in samples if self.missing[x]]):
            raise BadSampleError(self._absence(absent))

    def _is_missing(self, sample: int, tensors: Sequence[NDArray[Any]]) -> bool:
        if self.missing is not None and self.missing[sample]:
            return True
        fills = (getattr(array, "shard_fill", None) for array in self.arrays.values())
        return not self.sparse and all(
            fill is not None and np.array_equal(x, np.full_like(x, fill), equal_nan=True)
            for x, fill in zip(tensors, fills, strict=True)
        )

    def _absence(self, samples: Sequence[int]) -> str:
        return (
            f"{self.label}: the values of {plural(len(samples), 'sample')} were never written, or "
            f"are lost: {listing(index_spans(samples), 20)}. {SPARSE_REMEDY}"
        )

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        every = {**self.arrays, **self.unused}
        arrays = choose_inputs(every, model, self.label) if model else self.arrays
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
        return replace(
            self,
            arrays=arrays,
            count=counts.pop(),
            inputs=inputs,
            specs=specs,
            missing=None if self.sparse or self.in_memory else missing_rows(list(arrays.values())),
            unused={name: array for name, array in every.items() if name not in arrays},
        )

    def narrow(self, samples: Sequence[int]) -> Self:
        if not all(isinstance(array, np.ndarray) for array in self.arrays.values()):
            return self
        rows = self._rows_of(samples)
        return self.holding(samples, [take(array, rows) for array in self.arrays.values()])

    def _rows_of(self, samples: Sequence[int]) -> Sequence[int]:
        return samples if self.held is None else list(np.searchsorted(self.held, samples).tolist())

    def holding(self, samples: Sequence[int], blocks: Sequence[Any]) -> Self:
        arrays = dict(zip(self.arrays, blocks, strict=True))
        return replace(self, arrays=arrays, held=samples, unused={})

    def paths(self) -> Iterator[Path]:
        if not self.in_memory:
            yield next(iter(self.arrays.values())).path
            yield from (file for array in self.arrays.values() for file in array.other_files)

    def fingerprint(self) -> str:
        if self.in_memory:
            return self._of_values(lambda array: str(array.name).encode())
        members = [array.member for array in self.arrays.values()]
        return BY_CONTENT + self._of_files(fingerprint_files, self.inputs, members).removeprefix(
            BY_CONTENT
        )

    def lasting_fingerprint(self) -> str:
        """A Dask array's name says how it is computed, but not what its files hold."""
        return BY_CONTENT + self._of_values(_block_digests) if self.is_lazy else self.fingerprint()

    def stamp(self) -> str:
        return "" if self.in_memory else self._of_files(stamp_files)

    def _of_values(self, of_lazy: Callable[[Any], bytes]) -> str:
        digest = hashlib.sha256()
        for array in self.arrays.values():
            if isinstance(array, np.ndarray):
                for block in np.array_split(array, 1 + array.nbytes // _READ_BYTES):
                    digest.update(block.tobytes())
            else:
                digest.update(of_lazy(array))
        return hashlib.sha256(repr((self.inputs, digest.hexdigest())).encode()).hexdigest()

    def _of_files(self, digest: Callable[..., str], *details: object) -> str:
        path, *others = self.paths()
        with file_errors(path):
            if not is_folder(path):
                return digest([path, *others], *details)
            if is_remote(path):
                return fingerprint_folder(path, None, *details)
            return digest([path / name for name in sorted(files_under(path))], *details)


def _block_digests(array: Any) -> bytes:
    def digest(block: NDArray[Any]) -> NDArray[np.uint64]:
        found = hashlib.sha256(np.ascontiguousarray(block).tobytes()).digest()
        return np.frombuffer(found, np.uint64, 1).reshape([1] * block.ndim)

    meta = np.zeros([0] * array.ndim, np.uint64)
    return bytes(array.map_blocks(digest, chunks=[1] * array.ndim, meta=meta).compute().tobytes())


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
