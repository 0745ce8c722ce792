"""Count values into histograms, in a compiled loop that releases the GIL."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import as_float32
from calispan.tasks.support.compiling import compiled, inlined

Cells = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Rising cells, and their counts."""

_BINS, _NEGATIVE = 2**16, 2**15  # A bin is a float's top 16 bits, of which the first is its sign.
# Adding to one counter again and again stalls the processor, and half of a ReLU's values are zero.
# So where neighbours often share a bin, they use several tables in turn. Otherwise, fetching
# those into the cache would cost more than it saves.
_LANES, _PAIRS_TO_TRY, _ALIKE_PAIRS = 4, 64, 5
_STRIDE = _BINS + 128  # Or the same bin of every lane would compete for one place in the cache.
_MOST_PENDING = 2**32  # Lanes are 32 bits wide, to keep them in the cache.
_BINS_PER_EXPONENT, _EXPONENT_OF_ONE, _NOT_FINITE = 128, 127, 255
_SEARCH_ORDER = np.array(
    [0, _NOT_FINITE, *sorted(range(1, _NOT_FINITE), key=lambda e: abs(e - _EXPONENT_OF_ONE))]
)
_MASK_BITS = 0xFF7FFFFF  # -FLT_MAX


class Counter:
    """One thread's counts for every tensor."""

    def __init__(self, tensors: int) -> None:
        # Few bins are ever used. Unlike NumPy's huge pages, a plain map takes memory only there.
        memory = mmap.mmap(-1, tensors * _LANES * _STRIDE * 4, access=mmap.ACCESS_COPY)
        self._tables = np.frombuffer(memory, np.uint32).reshape(tensors, _LANES, _STRIDE)
        self._pending = [0] * tensors
        self._lanes = np.ones(tensors, np.int64)
        self._spilled: list[Cells] = []

    def add(self, column: int, values: NDArray[Any]) -> None:
        bits = as_float32(values).ravel().view(np.uint32)
        bits.flags.writeable = False  # One array type, so one compilation.
        if self._pending[column] + len(bits) > _MOST_PENDING:
            self._spilled = self.drain()
        self._pending[column] += _count(bits, self._tables, self._lanes, column)

    def drain(self) -> list[Cells]:
        """Everything counted since the last call, in parts to be added up."""
        found = [
            *self._spilled,
            _drain(self._tables, self._lanes, np.array(self._pending, np.int64)),
        ]
        self._pending, self._spilled = [0] * len(self._pending), []
        return found


@compiled
def _count(bits: Any, tables: Any, lanes: Any, column: int) -> int:
    """Returns how many values are now in the table that were not before."""
    mask_bin, one, done = _MASK_BITS >> 16, np.uint32(1), 0
    table, alike = tables[column], 0
    before = table[:, mask_bin].sum()
    for i in range(0, len(bits) - 1, (len(bits) // _PAIRS_TO_TRY) | 1):
        alike += bits[i] >> 16 == bits[i + 1] >> 16
    if alike >= _ALIKE_PAIRS:
        lanes[column] = _LANES
        done = len(bits) - len(bits) % _LANES
        for start in range(np.uint64(0), np.uint64(done), np.uint64(_LANES)):
            for lane in range(np.uint64(_LANES)):
                table[lane, np.uint64(bits[start + lane] >> 16)] += one
    for i in range(np.uint64(done), np.uint64(len(bits))):
        table[0, np.uint64(bits[i] >> 16)] += one
    counted = len(bits)
    if table[:, mask_bin].sum() != before:  # Rare, so kept out of the loops above.
        for i in range(len(bits)):
            if bits[i] == _MASK_BITS:
                table[i % _LANES if i < done else 0, mask_bin] -= one
                counted -= 1
    return counted


@compiled
def _drain(tables: Any, lanes: Any, pending: Any) -> tuple[Any, Any]:
    """Empty the tables, reading outwards from 1.0 only until every value is accounted for."""
    used = np.zeros((len(tables), 2, _NOT_FINITE + 1), np.bool_)
    for column, left in enumerate(pending):
        for exponent in _SEARCH_ORDER:
            for sign in range(2 if left else 0):
                start = sign * _NEGATIVE + exponent * _BINS_PER_EXPONENT
                for lane in range(lanes[column]):
                    found = np.int64(tables[column, lane, start : start + _BINS_PER_EXPONENT].sum())
                    used[column, sign, exponent] |= found > 0
                    left -= found
        if used[column, 1, 0]:  # -0.0 counts as 0.0.
            used[column, 0, 0] = True

    cells = np.empty(used.sum() * _BINS_PER_EXPONENT, np.int64)
    counts, filled = np.empty_like(cells), 0
    for block in np.flatnonzero(used):
        for cell in range(block * _BINS_PER_EXPONENT, (block + 1) * _BINS_PER_EXPONENT):
            column, place = divmod(cell, _BINS)
            count = _take(tables, column, lanes[column], place)
            count += 0 if place else _take(tables, column, lanes[column], _NEGATIVE)
            if count and block & _NOT_FINITE != _NOT_FINITE:
                cells[filled], counts[filled] = cell, count
                filled += 1
    return cells[:filled].copy(), counts[:filled].copy()


@inlined
def _take(tables: Any, column: int, lanes: int, place: int) -> int:
    count = 0
    for lane in range(lanes):
        if tables[column, lane, place]:  # Writing would give an unused page memory.
            count += tables[column, lane, place]
            tables[column, lane, place] = 0
    return count
