"""The run store: a Zarr group that keeps everything known about runs. See docs/formats.md.

Its root attribute `runs` says how many rows count. An append writes past them, and then raises it.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import ORIGINS, Runs
from calispan.tasks.core.statistic import Arrays, Statistic
from calispan.tasks.core.stream import HEAD_ROWS, Stream, with_totals
from calispan.tasks.formats.zarr_io import attributes, write_group, zarr_errors
from calispan.tasks.graph.tensors import Tensor, TensorKey
from calispan.tasks.statistics import ALWAYS, INTERNAL, OPTIONAL, statistic_named
from calispan.tasks.storage.paths import (
    beside,
    files_under,
    for_zarr,
    is_folder,
    is_remote,
    real,
    stamp,
)
from calispan.tasks.storage.sharing import located
from calispan.tasks.support.errors import CalispanError, file_errors, require
from calispan.tasks.support.lazy import Lazy

VERSION = 1
UNFINISHED, KEPT = "unfinished", "kept"
"""The groups that hold a job's own work: until it is done, and for good."""
PENDING = "pending"
"""The group, and the attribute, for new arrays that count but are not yet in their place."""
EDITION = "edition"
"""In a bucket, the attribute that changes whenever the runs do."""
TENSOR_COLUMNS = ("key", "name", "op_type", "tensor_dtype", "rank")
BY_RUN = (*ORIGINS, "min", "max", "nonfinite", "masked", "observed")


def read(path: Path) -> Runs:
    """The store's finished runs. Their tables are loaded on first use."""
    return Stored(path).runs()


def locate(path: Path) -> Path:
    """Where the store is. A job killed between two renames leaves it under another name."""
    replaced = beside(real(path), "replaced")
    with file_errors(path):
        return replaced if not is_remote(path) and replaced.is_dir() and not path.exists() else path


def is_run_store(path: Path) -> bool:
    return attributes(path).get("calispan_format") == "runs"


def holds_runs(path: Path) -> bool:
    """False for the shell that a job makes before its first runs are published."""
    return "runs" in attributes(path)


def is_unfinished(path: Path) -> bool:
    if attributes(path).get("finished"):
        return False
    with file_errors(path):
        return any(is_folder(path / name) for name in (UNFINISHED, KEPT))


def mark(path: Path, finished: bool, **more: Any) -> None:
    found = {"calispan_format": "runs", "calispan_version": VERSION, **attributes(path)}
    write_group(path, {**found, **more, "finished": finished})


class Stored(Mapping[str, NDArray[Any]]):
    """Loads each array when it is asked for, unless the store has been changed since."""

    def __init__(self, path: Path) -> None:
        self.path = folder = locate(path).absolute()
        self._label = path if locate(path) == path else folder
        with zarr_errors(self._label):
            self._stamp = self._current_stamp()
            self.attributes = _checked_attributes(path, folder)
            self.count = int(self.attributes["runs"])
            self._opened: dict[str, Any] = {}
            for name in BY_RUN:
                self.array(name)
            columns = [self[name].tolist() for name in TENSOR_COLUMNS]
            rows = zip(*columns, strict=True)
            self.tensors = tuple(Tensor(TensorKey.parse(key), *rest) for key, *rest in rows)
            for name in BY_RUN[len(ORIGINS) :]:
                if self.array(name).shape[1:] != (len(self.tensors),):
                    raise ValueError(f"'{name}' does not have a column for each tensor")

    def runs(self) -> Runs:
        names = [*ALWAYS, *(name for name in (*OPTIONAL, *INTERNAL) if self.attributes.get(name))]
        origins = Lazy({name: partial(self.__getitem__, name) for name in ORIGINS})
        with zarr_errors(self._label):
            statistics = {name: statistic_named(name).from_variables(self) for name in names}
        home = real(self.path).parent
        recordings = tuple(located(x, home) for x in self.attributes.get("recordings", ()))
        return Runs(self.tensors, origins, statistics, self.open_lazily, recordings)

    def stream(self) -> Stream:
        head = with_totals(self.rows(range(min(HEAD_ROWS, self.count))), self.runs())
        if not head.model_digest and len(head) < self.count:  # ONE's formats have none.
            digests = (block.model_digest for block in Stream(head, self.count, self.rows).blocks())
            head.origins["model_digest"][0] = next(filter(None, digests), "")
        return Stream(head, self.count, self.rows)

    def rows(self, rows: range) -> Runs:
        """Each of their arrays is loaded on first use."""
        arrays = Lazy({name: partial(self._load, name, rows) for name in BY_RUN})
        tables: dict[str, Statistic] = {
            x: statistic_named(x).from_variables(arrays) for x in ALWAYS
        }
        return Runs(
            self.tensors, Lazy({x: partial(arrays.__getitem__, x) for x in ORIGINS}), tables
        )

    def array(self, name: str) -> Any:
        import zarr

        if name not in self._opened:
            place = self._place(name)
            if f"{place}/zarr.json" not in self._files:
                raise ValueError(f"'{name}' is missing")
            array = zarr.open_array(for_zarr(self.path), path=place, mode="r")
            shape = array.shape
            if name in BY_RUN:
                growing = not self.attributes.get("finished") and shape[0] > self.count
                if shape[0] != self.count and not growing:
                    raise ValueError(f"'{name}' has {shape[0]:,} runs, not {self.count:,}")
                shape = (self.count, *shape[1:])
            # Zarr fills in for a lost chunk without a word, so every chunk is stored and counted.
            grid = [-(-length // size) for length, size in zip(shape, array.chunks, strict=True)]
            keys = (array.metadata.encode_chunk_key(index) for index in np.ndindex(*grid))
            if not all(f"{place}/{key}" in self._files for key in keys):
                raise ValueError(f"part of '{name}' is missing")
            self._opened[name] = array
        return self._opened[name]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._load(name, range(self.count) if name in BY_RUN else None)

    def __iter__(self) -> Iterator[str]:
        if PENDING in self.attributes:
            return map(str, self.attributes[PENDING]["all"])
        arrays = (name.split("/") for name in sorted(self._files) if name.endswith("/zarr.json"))
        return (x[0] for x in arrays if len(x) == 2 and x[0] not in (UNFINISHED, KEPT, PENDING))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def open_lazily(self) -> Arrays:
        return Lazy({name: partial(self._as_dask_array, name) for name in self})

    @cached_property
    def _files(self) -> set[str]:
        return set(files_under(self.path))

    def _place(self, name: str) -> str:
        waiting = self.attributes.get(PENDING, {}).get("waiting", ())
        return f"{PENDING}/{name}" if name in waiting else name

    def _as_dask_array(self, name: str) -> Any:
        """Through xarray, since nothing under tasks/ imports Dask."""
        self._check_unchanged()
        xarray, (group, _, _) = require("xarray", "notebook"), self._place(name).rpartition("/")
        others = [x.split("/")[-2] for x in self._files if x.endswith("/zarr.json")]
        with zarr_errors(self._label):
            self.array(name)
            whole = xarray.open_zarr(
                for_zarr(self.path),
                group=group or None,
                consolidated=False,
                mask_and_scale=False,
                drop_variables=set(others) - {name},
            )[name].data
        return whole[: self.count] if name in BY_RUN else whole

    def _load(self, name: str, rows: range | None) -> NDArray[Any]:
        try:
            with zarr_errors(self._label):
                array = self.array(name)
                if array.dtype.kind != "T":
                    return np.asarray(array[... if rows is None else slice(rows.start, rows.stop)])
                return _texts(array, range(array.shape[0]) if rows is None else rows)
        finally:
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        with zarr_errors(self._label):
            if self._current_stamp() != self._stamp:
                raise CalispanError(f"{self._label}: changed after it was opened. Read it again.")

    def _current_stamp(self) -> object:
        """A job that begins, or gives up, changes `finished` and none of the runs."""
        found = attributes(self.path)
        marks = [found.get(name) for name in ("runs", PENDING, EDITION)]
        return marks, stamp(self.path / "key" / "zarr.json")


def _checked_attributes(path: Path, folder: Path) -> dict[str, Any]:
    found = attributes(folder)
    if not found and not is_folder(folder):
        raise FileNotFoundError
    if found.get("calispan_format") != "runs":
        raise CalispanError(f"{path}: not a run store. Give a result of `calispan record`.")
    if found["calispan_version"] != VERSION:
        raise CalispanError(
            f"{path}: is a version {found['calispan_version']} run store, but this calispan "
            f"reads up to version {VERSION}. Upgrade calispan."
        )
    if "runs" not in found and found.get("finished"):
        raise CalispanError(f"{path}: holds a comparison, not runs. Give a recording.")
    if "runs" not in found:
        raise CalispanError(
            f"{path}: is unfinished, and holds no runs yet. Run its job again to resume it."
        )
    return found


def _texts(array: Any, rows: range) -> NDArray[Any]:
    """Runs that have the same text share one string."""
    found, known, step = np.empty(len(rows), object), dict[str, str](), array.chunks[0]
    for start in range(rows.start, rows.stop, step):
        texts = array[start : min(start + step, rows.stop)].tolist()
        found[start - rows.start :][: len(texts)] = list(map(known.setdefault, texts, texts))
    return found
