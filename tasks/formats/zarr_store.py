"""The run store: a Zarr group that keeps everything known about runs. See docs/formats.md."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, file_errors
from calispan.tasks.core.runs import ORIGINS, TABLES, Runs
from calispan.tasks.core.tensors import Tensor, TensorKey
from calispan.tasks.formats.matching import merge_runs
from calispan.tasks.formats.zarr_io import zarr_errors
from calispan.tasks.statistics.histograms import BINS, Histograms, bin_edges

VERSION = 1
UNFINISHED = "unfinished"
_TENSOR_COLUMNS = ("key", "name", "op_type", "tensor_dtype", "rank")
_CELLS_PER_CHUNK = 2**21


def read(path: Path) -> Runs:
    """The store's finished runs. Their tables are loaded on first use."""
    folder = locate(path)
    with zarr_errors(path if folder == path else folder):
        found = attributes(folder)
        if found.get("calispan_format") != "runs":
            raise CalispanError(f"{path}: not a run store. Give a result of `calispan record`.")
        if found["calispan_version"] != VERSION:
            raise CalispanError(
                f"{path}: is a version {found['calispan_version']} run store, but this calispan "
                f"reads up to version {VERSION}. Upgrade calispan."
            )
        if not holds_runs(folder):
            raise CalispanError(
                f"{path}: is unfinished, and holds no runs yet. Run its job again to resume it."
            )
        columns = [_load(folder, name).tolist() for name in _TENSOR_COLUMNS]
        tensors = [Tensor(TensorKey.parse(k), *rest) for k, *rest in zip(*columns, strict=True)]
        histograms = _load_histograms(folder) if found.get("histograms") else None
    return Runs(tuple(tensors), LazyArrays(folder.absolute()), histograms)


def locate(path: Path) -> Path:
    """Where the store is. A job killed between two renames leaves it under another name."""
    target = path.resolve()
    replaced = target.with_name(f".{target.name}.replaced")
    return replaced if replaced.is_dir() and not path.exists() else path


def attributes(path: Path) -> dict[str, Any]:
    """The root's attributes, read without the cost of importing zarr."""
    if not (path / "zarr.json").is_file():
        return {}
    with zarr_errors(path):
        return dict(dict(json.loads((path / "zarr.json").read_bytes())).get("attributes", {}))


def is_run_store(path: Path) -> bool:
    return attributes(path).get("calispan_format") == "runs"


def holds_runs(path: Path) -> bool:
    """False for the shell that a job makes before its first runs are published."""
    return "runs" in attributes(path)


def is_unfinished(path: Path) -> bool:
    return (path / UNFINISHED).is_dir() and not attributes(path).get("finished")


def mark(path: Path, finished: bool) -> None:
    import zarr

    found = {"calispan_format": "runs", "calispan_version": VERSION, **attributes(path)}
    zarr.open_group(path, mode="a").attrs.put({**found, "finished": finished})


class LazyArrays(Mapping[str, NDArray[Any]]):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()
        self._loaded: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in TABLES + ORIGINS:
            raise KeyError(name)
        if name not in self._loaded:
            self.check_unchanged()
            with zarr_errors(self.path):
                self._loaded[name] = _load(self.path, name)
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(TABLES + ORIGINS)

    def __len__(self) -> int:
        return len(TABLES + ORIGINS)

    def check_whole(self) -> None:
        """For a reader that goes to the store itself."""
        self.check_unchanged()
        with zarr_errors(self.path):
            for name in TABLES:
                _open(self.path, name)

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CalispanError(f"{self.path}: changed after it was opened. Read it again.")

    def _current_stamp(self) -> int:
        with file_errors(self.path):
            return (self.path / "min" / "zarr.json").stat().st_mtime_ns


def _open(path: Path, name: str) -> Any:
    import zarr

    array = zarr.open_array(path, path=name, mode="r")
    # Zarr fills in for a lost chunk without a word, so every chunk is stored and counted.
    if array.size and array.nchunks_initialized != array.nchunks:
        raise ValueError(f"part of '{name}' is missing")
    return array


def _load(path: Path, name: str) -> NDArray[Any]:
    values = np.asarray(_open(path, name)[...])
    return values.astype(object) if values.dtype.kind == "T" else values


def _load_histograms(path: Path) -> Histograms:
    bins, array = _load(path, "bin").astype(np.int64), _open(path, "histogram")
    order, total = np.argsort(bins), Histograms.empty()
    for start in range(0, array.shape[0], array.chunks[0]):
        block = array[start : start + array.chunks[0]][:, order]
        rows, places = np.nonzero(block)
        total += Histograms((rows + start) * BINS + bins[order][places], block[rows, places])
    return total


def write(runs: Runs, path: Path) -> None:
    import zarr

    group = zarr.create_group(path)
    for name in TABLES:
        _store(group, name, runs.arrays[name], "run", "tensor")
    _store(group, "observed", runs.observed, "run", "tensor")
    for name in ORIGINS:
        _store(group, name, runs.arrays[name], "run")
    _store(group, "tensor", np.array([t.label for t in runs.tensors], object), "tensor")
    for field, name in enumerate(_TENSOR_COLUMNS):
        values = np.array([str(t.key) if field == 0 else t[field] for t in runs.tensors], object)
        _store(group, name, values.astype(np.int32) if name == "rank" else values, "tensor")
    found: dict[str, Any] = {"runs": len(runs), "coordinates": " ".join(ORIGINS + _TENSOR_COLUMNS)}
    if runs.histograms:
        _store_histograms(group, runs.histograms, len(runs.tensors))
        found |= {"histograms": True, "coordinates": f"{found['coordinates']} bin_lower bin_upper"}
    group.attrs.put(found)
    mark(path, finished=True)


def _store_histograms(group: Any, histograms: Histograms, tensors: int) -> None:
    bins = histograms.used_bins()
    _store(group, "bin", bins.astype(np.uint16), "bin")
    for name, edges in zip(("bin_lower", "bin_upper"), bin_edges(bins), strict=True):
        _store(group, name, edges.astype(np.float32), "bin")
    array = _create(group, "histogram", (tensors, len(bins)), np.int64, "tensor", "bin")
    for start in range(0, tensors, array.chunks[0]):
        columns = range(tensors)[start : start + array.chunks[0]]
        array[start : columns.stop] = histograms.table(columns, bins)


def _store(group: Any, name: str, values: NDArray[Any], *dimensions: str) -> None:
    dtype: Any = values.dtype
    if values.dtype == object:  # File names need not be valid UTF-8.
        values = np.array([x.encode(errors="backslashreplace").decode() for x in values], object)
        dtype = str
    _create(group, name, values.shape, dtype, *dimensions)[...] = values


def _create(group: Any, name: str, shape: tuple[int, ...], dtype: Any, *dimensions: str) -> Any:
    from zarr.codecs import ZstdCodec

    others = [max(1, length) for length in shape[1:]]
    rows = max(1, min(shape[0], _CELLS_PER_CHUNK // int(np.prod(others))))
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(rows, *others),
        compressors=ZstdCodec(level=1, checksum=True),
        dimension_names=dimensions,
        config={"write_empty_chunks": True},
    )


def append(runs: Runs, existing: Path, path: Path) -> None:
    write(merge_runs([read(existing), runs], [str(existing), "this job"]), path)
