"""OMMD, the minmax.bin that onert writes and its on-device quantizer reads."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.core.stream import HEAD_ROWS, Stream
from calispan.tasks.formats.ommd_note import read_note
from calispan.tasks.graph.tensors import Tensor, TensorKey
from calispan.tasks.statistics.extremes import bare_runs, envelope
from calispan.tasks.storage.paths import copy_file, is_remote, read_range
from calispan.tasks.support.errors import CalispanError, file_errors, log, plural

SUFFIXES = (".bin", ".ommd")
MAGIC = b"DMMO"  # 0x4F4D4D44, little-endian.
_VERSION, MOST_BYTES = 1, 2**32 - 1
_HEADER = struct.Struct("<4sII")  # Magic, version, runs.
_RUN_HEADER = struct.Struct("<II")  # Operator entries, input entries.
_ENTRY_WORDS = 5  # Model, subgraph, index, min, max.
_BLOCK_WORDS, _CACHED_WORDS = 2**22, 2**17
# Runs that share next to no keys would need a table far larger than their file.
_MAX_CELLS_PER_WORD, _ALWAYS_AFFORDABLE_CELLS = 16, 2**24

# Runs with the same keys in the same order share a layout: its operator count and key words.
_Layout = tuple[int, bytes]


def read(path: Path, recover: bool = False) -> Runs:
    with file_errors(path):
        count = _read_header(path)
        size, words = _words(path)
        layouts, whole, end = _find_runs(words, count)
        if whole < count or end * 4 != size:
            state = "is cut off after" if whole < count else "has stray bytes after"
            damage = (
                f"{path}: its header counts {plural(count, 'run')}, but it {state} "
                f"{plural(whole, 'whole run')}."
            )
            if not whole:
                raise CalispanError(f"{damage} Record it again.")
            if not recover:
                raise CalispanError(f"{damage} `calispan merge --recover` keeps those.")
            log.info(f"{damage} Recovered {plural(whole, 'run')}.")
    return _tabulate(path, words, layouts, whole)


def read_head(path: Path) -> Runs:
    """Its first runs. If all are as long as the first, the rest need not be read to be counted."""
    with file_errors(path):
        count, size = _read_header(path), path.stat().st_size
        length = 8 + 4 * _ENTRY_WORDS * sum(struct.unpack("<II", read_range(path, 12, 8).ljust(8)))
        if size != _HEADER.size + count * length:
            return read(path)
        count = min(count, HEAD_ROWS)
        words = np.frombuffer(read_range(path, 0, _HEADER.size + count * length), "<u4")
    layouts, whole, _ = _find_runs(words, count)
    return _tabulate(path, words, layouts, whole)


def _words(path: Path) -> tuple[int, NDArray[np.uint32]]:
    size = path.stat().st_size
    if is_remote(path):
        return size, np.frombuffer(path.read_bytes(), "<u4", size // 4)
    return size, np.asarray(np.memmap(path, "<u4", "r", shape=size // 4))


def _read_header(path: Path) -> int:
    header = read_range(path, 0, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise CalispanError(
            f"{path}: not an OMMD file, or one cut off in its header: expected 12 bytes that "
            f"start with {MAGIC.decode()}. Check the path, or record it again."
        )
    _, version, count = _HEADER.unpack(header)
    if version != _VERSION:
        raise CalispanError(f"{path}: is OMMD version {version}, but only version 1 is known.")
    return int(count)


def _find_runs(
    words: NDArray[np.uint32], count: int
) -> tuple[dict[_Layout, list[tuple[int, int]]], int, int]:
    """Each layout's (run, first word) pairs, the number of whole runs and where they end."""
    layouts = defaultdict(list)
    run, position = 0, _HEADER.size // 4
    while run < count and position + 2 <= len(words):
        operators, inputs = words[position : position + 2].tolist()
        end = position + 2 + _ENTRY_WORDS * (operators + inputs)
        if end > len(words):
            break
        keys = words[position + 2 : end].reshape(-1, _ENTRY_WORDS)[:, :3]
        layouts[operators, keys.tobytes()].append((run, position + 2))
        run, position = run + 1, end
    return layouts, run, position


def _tabulate(
    path: Path, words: NDArray[np.uint32], layouts: dict[_Layout, list[tuple[int, int]]], count: int
) -> Runs:
    entries = {layout: _first_entries(layout) for layout in layouts}
    keys = sorted({key for found in entries.values() for key in found})
    if count * len(keys) > max(_MAX_CELLS_PER_WORD * len(words), _ALWAYS_AFFORDABLE_CELLS):
        raise CalispanError(
            f"{path}: its {count:,} runs have {len(keys):,} different keys and share almost "
            "none, so they are not of one model. Record it again."
        )
    note = read_note(path)
    runs = bare_runs(list(map(Tensor, keys)), count, str(path), note.model_digest if note else "")
    runs = replace(runs, recordings=tuple(note.recordings if note else ()))
    column_of = {key: column for column, key in enumerate(keys)}
    for layout, places in layouts.items():
        columns = np.array([column_of[key] for key in entries[layout]], int)
        offsets = np.array(list(entries[layout].values()), int) * _ENTRY_WORDS + 3
        step = max(1, _BLOCK_WORDS // (1 + len(columns)))
        for start in range(0, len(places), step):
            rows, firsts = np.array(places[start : start + step]).T[:, :, np.newaxis]
            low, high = (words[firsts + offsets + word].view("<f4") for word in (0, 1))
            unobserved = np.isnan(low) | np.isnan(high)
            low[unobserved] = high[unobserved] = np.nan
            runs.minima[rows, columns], runs.maxima[rows, columns] = low, high
    return runs


def _first_entries(layout: _Layout) -> dict[TensorKey, int]:
    """Each key's place in a run. As in ONE's reader, the first of two equal keys wins."""
    operators, key_bytes = layout
    found: dict[TensorKey, int] = {}
    for entry, (model, subgraph, index) in enumerate(struct.iter_unpack("<3I", key_bytes)):
        key = TensorKey(model, subgraph, "op" if entry < operators else "input", index)
        found.setdefault(key, entry)
    return found


def write(runs: Stream, path: Path) -> None:
    with path.open("wb") as file:
        file.write(_HEADER.pack(MAGIC, _VERSION, runs.count))
        _write_runs(runs, file)


def append(runs: Stream, existing: Path, path: Path) -> None:
    """Write the runs of `existing`, byte for byte, and then these."""
    count = _read_header(existing) + runs.count
    copy_file(existing, path)
    with path.open("r+b") as file:
        file.write(_HEADER.pack(MAGIC, _VERSION, count))
        file.seek(0, 2)
        _write_runs(runs, file)


def _write_runs(runs: Stream, file: BinaryIO) -> None:
    for block in runs.blocks():
        _write_block(block, file)


def check_size(label: object, stored: int, count: int, tensors: Sequence[Tensor]) -> None:
    """Before `count` runs are added to a file that has `stored` bytes, or none."""
    each = _RUN_HEADER.size + 4 * _ENTRY_WORDS * len({tensor.key.entry for tensor in tensors})
    if (most := (MOST_BYTES - max(stored, _HEADER.size)) // each) < count:
        raise CalispanError(
            f"{label}: would pass the 4 GB that ONE's reader accepts, since it has room for only "
            f"{max(0, most):,} more runs, not {count:,}. Write a .zarr store, or use fewer samples."
        )


def _write_block(runs: Runs, file: BinaryIO) -> None:
    runs = envelope(runs)
    keys = [tensor.key for tensor in runs.tensors]
    order = sorted(range(len(keys)), key=lambda column: keys[column].kind != "op")
    operators = sum(key.kind == "op" for key in keys)
    template = np.zeros(2 + _ENTRY_WORDS * len(keys), "<u4")
    for entry, column in zip(template[2:].reshape(-1, _ENTRY_WORDS), order, strict=True):
        entry[:3] = keys[column].model, keys[column].subgraph, keys[column].position
    template[:2] = operators, len(keys) - operators
    step = max(1, _CACHED_WORDS // len(template))
    blank = np.tile(template, (min(step, len(runs)), 1))
    for start in range(0, len(runs), step):
        low = runs.minima[start : start + step].take(order, axis=1)
        block, missing = blank[: len(low)], np.isnan(low)
        block.view("<f4")[:, 5::_ENTRY_WORDS] = low
        block.view("<f4")[:, 6::_ENTRY_WORDS] = runs.maxima[start : start + step].take(
            order, axis=1
        )
        if missing.any():
            block, keep = block.copy(), np.ones(block.shape, bool)
            block[:, 0] = operators - missing[:, :operators].sum(axis=1)
            block[:, 1] = len(keys) - operators - missing[:, operators:].sum(axis=1)
            keep[:, 2:] = ~missing.repeat(_ENTRY_WORDS, axis=1)
            block = block[keep]
        file.write(block.data)
