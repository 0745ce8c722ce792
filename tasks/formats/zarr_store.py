"""The run store: a Zarr group that keeps everything known about runs. See docs/formats.md."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, file_errors, require
from calispan.tasks.core.lazy import Lazy
from calispan.tasks.core.runs import ORIGINS, Runs
from calispan.tasks.core.statistic import Arrays, Variable
from calispan.tasks.core.tensors import Tensor, TensorKey
from calispan.tasks.formats.matching import merge_runs
from calispan.tasks.formats.zarr_io import zarr_errors
from calispan.tasks.statistics import ALWAYS, INTERNAL, OPTIONAL, statistic_named

VERSION = 1
UNFINISHED, KEPT = "unfinished", "kept"
"""The groups that hold a job's own work: until it is done, and for good."""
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
        if not holds_runs(folder) and found.get("finished"):
            raise CalispanError(f"{path}: holds a comparison, not runs. Give a recording.")
        if not holds_runs(folder):
            raise CalispanError(
                f"{path}: is unfinished, and holds no runs yet. Run its job again to resume it."
            )
        columns = [_load(folder, name).tolist() for name in _TENSOR_COLUMNS]
        tensors = [Tensor(TensorKey.parse(k), *rest) for k, *rest in zip(*columns, strict=True)]
        stored = _StoredArrays(folder.absolute())
        names = [*ALWAYS, *(name for name in (*OPTIONAL, *INTERNAL) if found.get(name))]
        statistics = {name: statistic_named(name).from_variables(stored) for name in names}
    origins = Lazy({name: partial(stored.__getitem__, name) for name in ORIGINS})
    return Runs(tuple(tensors), origins, statistics, stored.open_lazily)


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
    working = any((path / name).is_dir() for name in (UNFINISHED, KEPT))
    return working and not attributes(path).get("finished")


def make_work_folder(folder: Path) -> None:
    """It is an empty group, so that xarray passes it over."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')


def mark(path: Path, finished: bool) -> None:
    import zarr

    found = {"calispan_format": "runs", "calispan_version": VERSION, **attributes(path)}
    zarr.open_group(path, mode="a").attrs.put({**found, "finished": finished})


class _StoredArrays(Mapping[str, NDArray[Any]]):
    """Loads each array when it is asked for, unless the store has been replaced since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._current_stamp()

    def __getitem__(self, name: str) -> NDArray[Any]:
        self._check_unchanged()
        with zarr_errors(self.path):
            return _load(self.path, name)

    def __iter__(self) -> Iterator[str]:
        arrays = (path.parent for path in sorted(self.path.glob("*/zarr.json")))
        return (path.name for path in arrays if path.name not in (UNFINISHED, KEPT))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def open_lazily(self) -> Arrays:
        self._check_unchanged()
        xarray = require("xarray", "notebook")
        with zarr_errors(self.path):
            opened = xarray.open_zarr(self.path, consolidated=False, mask_and_scale=False)
        return Lazy({name: partial(self._whole, opened, name) for name in self})

    def _whole(self, opened: Any, name: str) -> Any:
        with zarr_errors(self.path):
            _open(self.path, name)
            return opened[name].data

    def _check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CalispanError(f"{self.path}: changed after it was opened. Read it again.")

    def _current_stamp(self) -> int:
        with file_errors(self.path):
            return (self.path / "sample" / "zarr.json").stat().st_mtime_ns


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


def write(runs: Runs, path: Path) -> None:
    import zarr

    group = zarr.create_group(path)
    group.attrs.put(write_arrays(runs, group))
    mark(path, finished=True)


def write_arrays(runs: Runs, group: Any) -> dict[str, Any]:
    """Returns the root attributes that make them count."""
    coordinates = [*ORIGINS, *_TENSOR_COLUMNS]
    for name in ORIGINS:
        _store(group, name, Variable(("run",), runs.origins[name]))
    rows = [(t.label, str(t.key), *t[1:]) for t in runs.tensors]
    names = ("tensor", *_TENSOR_COLUMNS)
    columns = {name: [row[field] for row in rows] for field, name in enumerate(names)}
    for name, column in columns.items():
        values = np.array(column, np.int32 if name == "rank" else object)
        _store(group, name, Variable(("tensor",), values))
    for statistic in runs.statistics.values():
        for name, variable in statistic.variables(runs.tensors).items():
            _store(group, name, variable)
            if variable.is_coordinate and name not in variable.dimensions:
                coordinates.append(name)
    optional = {name: True for name in (*OPTIONAL, *INTERNAL) if name in runs.statistics}
    return {"runs": len(runs), "coordinates": " ".join(coordinates), **optional}


def _store(group: Any, name: str, variable: Variable) -> None:
    from zarr.codecs import ZstdCodec

    values, is_text = variable.values, variable.values.dtype == object
    if is_text:  # File names need not be valid UTF-8.
        values = np.array([x.encode(errors="backslashreplace").decode() for x in values], object)
    others = [max(1, length) for length in values.shape[1:]]
    rows = max(1, min(len(values), _CELLS_PER_CHUNK // int(np.prod(others))))
    group.create_array(
        name,
        shape=values.shape,
        dtype=str if is_text else values.dtype,
        chunks=(rows, *others),
        compressors=ZstdCodec(level=1, checksum=True),
        dimension_names=variable.dimensions,
        config={"write_empty_chunks": True},
    )[...] = values


def append(runs: Runs, existing: Path, path: Path) -> None:
    write(merge_runs([read(existing), runs], [str(existing), "this job"]), path)
