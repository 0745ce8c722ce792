"""ONE's calibration HDF5: a dataset at /value/<sample>/<input>, typed or raw."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t
from numpy.typing import NDArray

from calispan.tasks.datasets.hdf5_checks import (
    check_filters,
    other_files,
    unwritten_rows,
)
from calispan.tasks.datasets.source import SPARSE_REMEDY, Sample, Source, fingerprint_files
from calispan.tasks.formats.hdf5 import read_hdf5, write_hdf5
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.storage.paths import open_binary
from calispan.tasks.support.errors import BadSampleError, CalispanError, listing, plural, printable

# From this size on, it pays to read a tensor's bytes outside h5py's process-wide lock.
_DIRECT_READ_BYTES = 64 * 1024
# Looking up many samples in a row keeps HDF5 in the cache, and its lock with one thread.
_BURST_BYTES = 32 * 2**20
_MOST_BYTES_IN_A_HEADER = 60_000


class _Extent(NamedTuple):
    """Where a tensor lies in the file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


_Found = NDArray[Any] | _Extent


@dataclass(frozen=True)
class OneHdf5Source(Source):
    label: str
    path: Path
    group: str
    count: int
    inputs: tuple[InputSpec, ...]
    holds_bytes: bool
    described: bool
    sparse: bool = False
    """Whether what was never written may be read as the fill value."""
    other_files: tuple[Path, ...] = ()

    @property
    def raw(self) -> bool:
        return self.holds_bytes

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        size = sum(spec.nbytes for spec in self.inputs)
        burst = max(1, _BURST_BYTES // max(size, _DIRECT_READ_BYTES))
        with read_hdf5(self.path, self.label) as file, open_binary(self.path) as stream:
            group = file[self.group].id
            readers = [_TensorReader(file, self.path, self.sparse) for _ in self.inputs]
            for start in range(0, len(samples), burst):
                found, failure = [], None
                try:
                    for sample in samples[start : start + burst]:
                        found.append(self._find(group, sample, readers))
                except BadSampleError as error:  # The samples before it still come first.
                    failure = error
                for tensors, name in found:
                    yield Sample([_loaded(tensor, stream) for tensor in tensors], name)
                if failure:
                    raise failure

    def paths(self) -> Iterator[Path]:
        yield from (self.path, *self.other_files)

    def fingerprint(self) -> str:
        return fingerprint_files(self.paths(), self.group)

    def _find(
        self, group: Any, sample: int, readers: list["_TensorReader"]
    ) -> tuple[list[_Found], str]:
        try:
            record = h5g.open(group, b"%d" % sample)
            if record.get_num_objs() != len(readers):
                raise BadSampleError(
                    f"{self.label}: sample {sample} has {plural(len(record), 'input')}, but "
                    f"sample 0 has {len(readers)}. Every sample needs the same inputs."
                )
            tensors = [
                reader.read(h5d.open(record, b"%d" % position))
                for position, reader in enumerate(readers)
            ]
        except (KeyError, ValueError, TypeError, OSError, RuntimeError) as error:
            if getattr(error, "errno", None):
                raise
            raise BadSampleError(
                f"{self.label}: cannot read sample {sample} ({error}). Expected undamaged "
                f"numeric datasets at {self.group}/{sample}/<input>, numbered from 0."
            ) from error
        description = h5py.Group(record).attrs.get("desc", "") if self.described else ""
        if isinstance(description, bytes):
            description = description.decode(errors="replace")
        return tensors, description if isinstance(description, str) else ""


class _TensorReader:
    """Reads one input of many samples through h5py's low-level API, which is 3 times faster."""

    def __init__(self, file: h5py.File, path: Path, sparse: bool) -> None:
        self._path, self._sparse = path, sparse
        self._file_number = file.id.fileno if file.userblock_size == 0 else None
        self._stored_type: Any = None

    def read(self, dataset: Any) -> _Found:
        stored_type = dataset.get_type()
        if self._stored_type is None or stored_type != self._stored_type:
            if dataset.dtype.kind not in "biufc":
                raise TypeError(f"it holds {dataset.dtype}")
            self._stored_type = stored_type
            self._dtype = np.dtype(dataset.dtype.name)
            self._memory_type = h5t.py_create(self._dtype)
            self._same_bytes = stored_type == self._memory_type
        shape, offset = dataset.shape, dataset.get_offset()  # None unless it is one plain piece.
        direct = offset is not None and self._same_bytes and dataset.fileno == self._file_number
        if direct and math.prod(shape) * self._dtype.itemsize >= _DIRECT_READ_BYTES:
            return _Extent(offset, shape, self._dtype)
        tensor = np.empty(shape, self._dtype)
        if tensor.size:
            if offset is None or not dataset.get_storage_size():
                self._check_stored(dataset)
            try:
                dataset.read(h5s.ALL, h5s.ALL, tensor, self._memory_type)
            except OSError:
                check_filters(dataset, self._path)
                dataset.read(h5s.ALL, h5s.ALL, tensor, self._memory_type)
        return tensor

    def _check_stored(self, dataset: Any) -> None:
        if dataset.get_create_plist().get_layout() == h5d.COMPACT:
            return
        stored = h5py.Dataset(dataset)
        try:
            gaps = unwritten_rows(stored, self._path).any()
        except CalispanError as error:
            raise BadSampleError(str(error)) from error
        if gaps and not self._sparse:
            raise BadSampleError(
                f"{self._path}: {stored.name} was never written, or only in part. {SPARSE_REMEDY}"
            )


def _loaded(found: _Found, stream: Any) -> NDArray[Any]:
    if not isinstance(found, _Extent):
        return found
    tensor = np.empty(found.shape, found.dtype)
    stream.seek(found.offset)
    if stream.readinto(tensor.data) < tensor.nbytes:
        raise OSError("a tensor runs past its end")
    return tensor


def open_one_hdf5(path: Path, group_name: str, sparse: bool) -> OneHdf5Source:
    with read_hdf5(path) as file:
        group = file.get(group_name)
        if not isinstance(group, h5py.Group):
            raise CalispanError(
                f"{path}: has no group '{group_name}'. Its top level holds: "
                f"{listing(file) or 'nothing'}. Choose one with --group."
            )
        count = _count_samples(path, group)
        first = group["0"]
        inputs = tuple(_stored_input(path, first, position) for position in range(len(first) or 1))
        raw, described = "rawData" in group.attrs, "desc" in first.attrs
        # Where samples are links to other files, the first and the last show that.
        ends = (group[str(sample)].get("0") for sample in (0, count - 1))
        linked = {
            x for end in ends if isinstance(end, h5py.Dataset) for x in other_files(end, path)
        }
        if linked:
            tensors = (x for record in group.values() for x in record.values())
            linked = {x for tensor in tensors for x in other_files(tensor, path)}
        found = count, inputs, raw, described, sparse, tuple(sorted(linked))
        return OneHdf5Source(str(path), path.absolute(), group.name, *found)


def _count_samples(path: Path, group: h5py.Group) -> int:
    count = len(group)
    if count == 0:
        raise CalispanError(f"{path}: {group.name} holds no samples.")
    if "run_0" in group:
        raise CalispanError(f"{path}: holds recorded runs, not samples. Give the dataset instead.")
    if "0" not in group or str(count - 1) not in group:
        strays = sorted(set(group) - {str(sample) for sample in range(count)})
        raise CalispanError(
            f"{path}: the samples in {group.name} must be named 0 to {count - 1}, but it also "
            f"holds {listing(strays)}. Close the gaps, and move anything else out of the group."
        )
    if not isinstance(group.get("0"), h5py.Group):
        raise CalispanError(
            f"{path}: {group.name}/0 is not a group, as in an nnkit tensor export. "
            f"Calibration data has a dataset at {group.name}/<sample>/<input>."
        )
    return count


def _stored_input(path: Path, record: h5py.Group, position: int) -> InputSpec:
    dataset = record.get(str(position))
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise CalispanError(
            f"{path}: sample 0 has no dataset named {position}. Inputs must be numbered from 0, "
            f"but {record.name} holds: {listing(record) or 'nothing'}."
        )
    return InputSpec("", dataset.dtype.newbyteorder("="), dataset.shape)


def write(samples: Iterable[Sample], path: Path, raw: bool = False) -> None:
    """With HDF5's own checksums on every value and every header. ONE's HDF5 1.8 reads those."""
    with write_hdf5(path, libver=("v108", "v108")) as file:
        group = file.create_group("value")
        if raw:
            group.attrs["rawData"] = np.bytes_("1")
        for number, sample in enumerate(samples):
            record = group.create_group(str(number))
            if sample.file:  # At a fixed length, it lies in the header too.
                text = printable(sample.file).encode()
                record.attrs.create("desc", text, dtype=h5py.string_dtype(length=len(text)))
            for position, tensor in enumerate(sample.tensors):
                record.create_dataset(str(position), data=tensor, **_checksummed(tensor))


def _checksummed(tensor: NDArray[Any]) -> dict[str, Any]:
    if tensor.nbytes > _MOST_BYTES_IN_A_HEADER:
        return {"chunks": tensor.shape, "fletcher32": True}
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_layout(h5d.COMPACT)
    return {"dcpl": properties}
