"""Samples kept as separate files: a folder, or one of ONE's list files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, file_errors, plural
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec
from calispan.tasks.datasets.conform import adapt
from calispan.tasks.datasets.source import Sample, Source, fingerprint_files
from calispan.tasks.datasets.stored_arrays import load_npy
from calispan.tasks.formats.zarr_io import is_store_name

Record = tuple[str, ...]
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_LIST_ENTRY = re.compile(r'"([^"]+)"|(\S+)')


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
        tensors = [np.fromfile(path, np.uint8) for path in paths]
        if len(tensors) > 1 or len(self.sizes) < 2:
            return tensors
        if tensors[0].size != sum(self.sizes):
            raise CalispanError(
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
        arrays = [load_npy(path) for path in paths]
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
                raise CalispanError(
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
        yield from map(Path, self._files())
        if self.list_file:
            yield self.list_file

    def fingerprint(self) -> str:
        return fingerprint_files(self._files())

    def _files(self) -> Iterator[str]:
        records = self.records.values() if isinstance(self.records, Mapping) else self.records
        folder = str(self.folder)
        return (os.path.join(folder, name) for names in records for name in names)  # noqa: PTH118


def list_folder(folder: Path) -> list[str]:
    """The files under a folder, in natural order, without the hidden ones that systems add."""

    def fail(error: OSError) -> None:
        raise error

    def visible(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _SYSTEM_FILES

    found = []
    with file_errors(folder):
        for parent, folders, names in os.walk(folder, onerror=fail):
            folders[:] = [name for name in folders if visible(name) and not is_store_name(name)]
            prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
            found += [prefix + name for name in names if visible(name)]
    return natsorted(sorted(found), alg=ns.IGNORECASE)


def read_list(path: Path) -> tuple[Path, list[Record]]:
    """The folder that a list's paths start from, and each line's paths."""
    try:
        with file_errors(path), path.open(encoding="utf-8-sig") as file:
            lines = [(number, line.strip()) for number, line in enumerate(file, 1) if line.strip()]
        if any("\0" in line for _, line in lines):
            raise UnicodeError
    except UnicodeError:
        raise CalispanError(
            f"{path}: not a dataset. Give an .h5, .npy, .npz or .zarr file, a folder, or a list "
            "of files saved as UTF-8 text."
        ) from None
    if not lines:
        raise CalispanError(f"{path}: lists no files. Put each sample's files on one line.")
    # ONE resolves paths from the working directory; people also write them from the list's own.
    homes = [Path.cwd(), path.absolute().parent]
    folder = next((home for home in homes if _entries(home, lines[0][1])[1] is None), homes[0])
    records: list[Record] = []
    for number, line in lines:
        names, absent = _entries(folder, line)
        if absent is not None:
            raise CalispanError(
                f"{path}: line {number}: there is no file '{absent[:200]}'. Expected one path per "
                "model input, separated by spaces; put a path that has spaces in double quotes."
            )
        if records and len(names) != len(records[0]):
            raise CalispanError(
                f"{path}: line {number} has {plural(len(names), 'file')}, but line "
                f"{lines[0][0]} has {len(records[0])}. Give one file per input on every line."
            )
        records.append(names)
    return folder, records


def _entries(folder: Path, line: str) -> tuple[Record, str | None]:
    """A line's paths, and the first that is not a file."""

    def exists(name: str) -> bool:
        return os.path.isfile(os.path.join(folder, name))  # noqa: PTH113, PTH118

    if exists(line):
        return (line,), None
    names = tuple(quoted or bare for quoted, bare in _LIST_ENTRY.findall(line))
    return names, next((name for name in names if not exists(name)), None)
