"""ONE's min/max HDF5: [min, max] at /value/run_<r>/model_<m>/subg_<s>/{input_<i>,op_<k>}."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import h5py
import numpy as np
from h5py import h5d, h5g, h5o, h5p, h5s, h5t

from calispan.tasks.core.recordings import preparations
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import HEAD_ROWS, Stream
from calispan.tasks.formats.hdf5 import copy_into_hdf5, read_hdf5
from calispan.tasks.graph.tensors import Tensor, TensorKey
from calispan.tasks.statistics.extremes import bare_runs, envelope
from calispan.tasks.storage.paths import copy_file
from calispan.tasks.support.errors import CalispanError

# ONE's tools ignore attributes of the root group.
_DIGEST, _RECORDINGS = "calispan_model_digest", "calispan_recordings"
_ENTRY = re.compile(rb"model_\d{1,9}/subg_\d{1,9}/(input|op)_\d{1,9}")


def read_head(path: Path) -> Runs:
    return read(path, HEAD_ROWS)


def read(path: Path, most: int | None = None) -> Runs:
    with read_hdf5(path) as file:
        group = file.get("value")
        if not isinstance(group, h5py.Group) or (len(group) and "run_0" not in group):
            raise CalispanError(
                f"{path}: not a min/max file: it has no group /value/run_0. "
                "Give a result of `calispan record` or of onert."
            )
        reader = _RunReader()
        found = []
        for run in range(len(group))[:most]:
            try:
                found.append(reader.read(h5g.open(group.id, b"run_%d" % run)))
            except (KeyError, ValueError, TypeError, OSError) as error:
                raise CalispanError(
                    f"{path}: cannot read /value/run_{run} ({error}). Expected runs numbered 0 "
                    f"to {len(group) - 1}, with two floats in each entry. Record it again."
                ) from error
        digest, recordings = str(file.attrs.get(_DIGEST, "")), _recordings(file)

    keys = sorted(reader.columns)
    runs = bare_runs([Tensor(key) for key in keys], len(found), str(path), digest)
    sorted_column = np.argsort([reader.columns[key] for key in keys])
    for row, (columns, pairs) in enumerate(found):
        pairs[np.isnan(pairs).any(axis=1)] = np.nan
        runs.minima[row, sorted_column[columns]], runs.maxima[row, sorted_column[columns]] = pairs.T
    return replace(runs, recordings=recordings)


def _recordings(file: h5py.File) -> tuple[dict[str, str], ...]:
    return tuple(map(dict, json.loads(file.attrs.get(_RECORDINGS, "[]"))))


class _RunReader:
    """Reads through h5py's low-level API, and parses each distinct list of names once."""

    def __init__(self) -> None:
        self.columns: dict[TensorKey, int] = {}
        self._parsed: dict[tuple[bytes, ...], tuple[list[bytes], list[int]]] = {}
        self._pair = h5s.create_simple((2,))

    def read(self, run: Any) -> tuple[list[int], Any]:
        """The run's columns, numbered as they were first met, and their (min, max) pairs."""
        columns: list[int] = []
        blocks = [np.empty((0, 2), np.float32)]
        for prefix, subgraph in _subgraphs(run):
            names, numbers = self._entries(prefix, _children(subgraph))
            pairs = np.empty((len(names), 2), np.float32)
            for name, pair in zip(names, pairs, strict=True):
                h5d.open(subgraph, name).read(self._pair, h5s.ALL, pair, h5t.NATIVE_FLOAT)
            columns += numbers
            blocks.append(pairs)
        return columns, np.concatenate(blocks)

    def _entries(self, prefix: bytes, children: list[bytes]) -> tuple[list[bytes], list[int]]:
        listed = (prefix, *children)
        if listed not in self._parsed:
            names, numbers = self._parsed[listed] = [], []
            for name in children:
                if _ENTRY.fullmatch(prefix + name):
                    key = TensorKey.parse((prefix + name).decode())
                    names.append(name)
                    numbers.append(self.columns.setdefault(key, len(self.columns)))
        return self._parsed[listed]


def _subgraphs(run: Any) -> Iterator[tuple[bytes, Any]]:
    for model_name in _children(run):
        if not model_name.startswith(b"model_"):
            raise ValueError(f"it holds '{model_name.decode(errors='replace')}', not model_0")
        model = h5g.open(run, model_name)
        for name in _children(model):
            yield b"%s/%s/" % (model_name, name), h5g.open(model, name)


def _children(group: Any) -> list[bytes]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return names


def write(runs: Stream, path: Path) -> None:
    with copy_into_hdf5(path, "w") as file:
        file.create_group("value")
        _write_runs(runs, file)


def append(runs: Stream, existing: Path, path: Path) -> None:
    """Write everything in `existing`, foreign groups included, and then these runs."""
    copy_file(existing, path)
    with copy_into_hdf5(path, "r+") as file:
        _write_runs(runs, file)


def _write_runs(runs: Stream, file: h5py.File) -> None:
    if runs.head.model_digest:
        file.attrs[_DIGEST] = runs.head.model_digest
    if noted := preparations([*_recordings(file), *runs.head.recordings]):
        file.attrs[_RECORDINGS] = json.dumps(noted)
    for block in runs.blocks():
        _write_block(block, file)


def _write_block(runs: Runs, file: h5py.File) -> None:
    """Fill in one run in memory and copy it, which is far cheaper than creating each dataset."""
    runs = envelope(runs)
    names = [
        f"model_{key.model}/subg_{key.subgraph}/{key.kind}_{key.position}"
        for key in (tensor.key for tensor in runs.tensors)
    ]
    target = file["value"]
    first = len(target)
    with h5py.File(f"template-{uuid4()}", "w", driver="core", backing_store=False) as scratch:
        template = scratch.create_group("run")
        template.create_group("model_0/subg_0")
        datasets = [_compact_pair(template, name) for name in names]
        pairs = np.empty((len(names), 2), ">f4")
        slots = list(zip(datasets, pairs, strict=True))
        for row in range(len(runs)):
            pairs[:, 0], pairs[:, 1] = runs.minima[row], runs.maxima[row]
            for dataset, pair in slots:
                dataset.write(h5s.ALL, h5s.ALL, pair, h5t.IEEE_F32BE)
            scratch.flush()
            run = f"run_{first + row}"
            h5o.copy(scratch.id, b"run", target.id, run.encode())
            for column in np.flatnonzero(np.isnan(pairs[:, 0])):
                del target[f"{run}/{names[column]}"]


def _compact_pair(run: h5py.Group, name: str) -> Any:
    folder, _, leaf = name.rpartition("/")
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_layout(h5d.COMPACT)
    properties.set_obj_track_times(False)  # Equal runs give equal bytes.
    parent = run.require_group(folder).id
    return h5d.create(parent, leaf.encode(), h5t.IEEE_F32BE, h5s.create_simple((2,)), properties)
