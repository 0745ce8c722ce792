"""Samples kept as separate files: a folder, or one of ONE's list files."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.numpy_files import DAMAGE, read_npy
from calispan.tasks.datasets.source import (
    Sample,
    Source,
    fingerprint_files,
    fingerprint_folder,
    stamp_files,
)
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import is_remote
from calispan.tasks.support.errors import BadSampleError, file_errors

Record = tuple[str, ...]


class UndecodableError(Exception):
    """Why a file is no sample. The source knows which sample it is."""


class Decoder(Protocol):
    """Turns one sample's files into its tensors. Its repr is part of the data's fingerprint."""

    def __call__(self, paths: Sequence[Path]) -> list[NDArray[Any]]: ...

    def for_model(self, model: Model) -> "Decoder": ...


@dataclass(frozen=True)
class RawDecoder:
    sizes: tuple[int, ...] = ()

    def __call__(self, paths: Sequence[Path]) -> list[NDArray[Any]]:
        tensors = [np.frombuffer(path.read_bytes(), np.uint8).copy() for path in paths]
        if len(tensors) > 1 or len(self.sizes) < 2:
            return tensors
        if tensors[0].size != sum(self.sizes):
            raise BadSampleError(
                f"{paths[0]}: has {tensors[0].size} bytes, but the model's {len(self.sizes)} "
                f"inputs need {sum(self.sizes)} together. Join them in the model's order."
            )
        return [part.copy() for part in np.split(tensors[0], np.cumsum(self.sizes[:-1]))]

    def for_model(self, model: Model) -> Self:
        return replace(self, sizes=tuple(spec.nbytes for spec in model.inputs))


@dataclass(frozen=True)
class NumpyDecoder:
    specs: tuple[InputSpec, ...] = ()

    def __call__(self, paths: Sequence[Path]) -> list[NDArray[Any]]:
        try:
            arrays = list(map(read_npy, paths))
        except DAMAGE as error:
            raise UndecodableError(
                f"not a NumPy file of numbers, or a cut-off one ({error})"
            ) from error
        tensors = [np.array(array, array.dtype.newbyteorder("="), order="C") for array in arrays]
        return list(map(adapt, tensors, self.specs)) if len(tensors) == len(self.specs) else tensors

    def for_model(self, model: Model) -> Self:
        return replace(self, specs=model.inputs)


@dataclass(frozen=True, eq=False)
class FileSource(Source):
    label: str
    folder: Path
    records: Sequence[Record] | Mapping[int, Record]
    """Each sample's files, relative to `folder`. A task's copy holds only its own samples."""
    count: int
    decoder: Decoder
    list_file: Path | None = None
    inputs: tuple[InputSpec, ...] = ()

    @property
    def raw(self) -> bool:
        return isinstance(self.decoder, RawDecoder)

    @property
    def preprocessing(self) -> str:
        return getattr(self.decoder, "description", "")

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        for sample in samples:
            names = self.records[sample]
            place = f"{self.label}: sample {sample} ({', '.join(names)})"
            try:
                with file_errors(place):
                    tensors = self.decoder([self.folder / name for name in names])
            except UndecodableError as error:
                raise BadSampleError(
                    f"{place}: {error}. Replace or remove it, or give --exclude {sample}."
                ) from error
            yield Sample(tensors, ",".join(names))

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        source = replace(self, decoder=self.decoder.for_model(model)) if model else self
        (sample,) = source.read([first])
        return replace(
            source, inputs=tuple(InputSpec("", t.dtype, t.shape) for t in sample.tensors)
        )

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, records={sample: self.records[sample] for sample in samples})

    def paths(self) -> Iterator[Path]:
        yield from (self.folder / name for name in self._names())
        if self.list_file:
            yield self.list_file

    def fingerprint(self) -> str:
        return self._digest(fingerprint_files)

    def stamp(self) -> str:
        return self._digest(stamp_files)

    def _digest(self, of_files: Callable[[Iterable[str]], str]) -> str:
        if is_remote(self.folder):
            return fingerprint_folder(self.folder, self._names())
        folder = str(self.folder)
        return of_files(os.path.join(folder, x) for x in self._names())  # noqa: PTH118

    def _names(self) -> Iterator[str]:
        records = self.records.values() if isinstance(self.records, Mapping) else self.records
        return (name for names in records for name in names)
