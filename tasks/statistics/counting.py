"""Count values into histograms, in a compiled loop that releases the GIL."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import as_float32
from calispan.tasks.statistics.compiling import compiled

Cells = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Rising cells, and their counts."""

_BINS, _NEGATIVE = 2**16, 2**15  # A bin is a float's top 16 bits, of which the first is its sign.
# Adding to one counter again and again stalls the processor, and half of a ReLU's values are
# zero. So each bin has several counters, which neighbouring values use in turn.
_LANES = 4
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
        memory = mmap.mmap(-1, tensors * _BINS * _LANES * 4, access=mmap.ACCESS_COPY)
        self._tables = np.frombuffer(memory, np.uint32).reshape(tensors, _BINS * _LANES)
        self._pending = [0] * tensors
        self._spilled: list[Cells] = []

    def add(self, column: int, values: NDArray[Any]) -> None:
        bits = as_float32(values).ravel().view(np.uint32)
        bits.flags.writeable = False  # One array type, so one compilation.
        if self._pending[column] + len(bits) > _MOST_PENDING:
            self._spilled = self.drain()
        self._pending[column] += _count(bits, self._tables[column])

    def drain(self) -> list[Cells]:
        """Everything counted since the last call, in parts to be added up."""
        found = [*self._spilled, _drain(self._tables, np.array(self._pending, np.int64))]
        self._pending, self._spilled = [0] * len(self._pending), []
        return found


@compiled
def _count(bits: Any, table: Any) -> int:
    """Returns how many values are now in the table that were not before."""
    mask_bin = (_MASK_BITS >> 16) * _LANES
    before = table[mask_bin : mask_bin + _LANES].sum()
    for i in range(len(bits)):
        table[np.uint64((bits[i] >> 16) * _LANES + (i & (_LANES - 1)))] += 1
    counted = len(bits)
    if table[mask_bin : mask_bin + _LANES].sum() != before:  # Rare, so kept out of the first loop.
        for i in range(len(bits)):
            if bits[i] == _MASK_BITS:
                table[mask_bin + (i & (_LANES - 1))] -= 1
                counted -= 1
    return counted


@compiled
def _drain(tables: Any, pending: Any) -> tuple[Any, Any]:
    """Empty the tables, reading outwards from 1.0 only until every value is accounted for."""
    blocks = tables.reshape(len(tables), 2, _NOT_FINITE + 1, _BINS_PER_EXPONENT * _LANES)
    used = np.zeros(blocks.shape[:3], np.bool_)
    for column, left in enumerate(pending):
        for exponent in _SEARCH_ORDER:
            for sign in range(2 if left else 0):
                found = np.int64(blocks[column, sign, exponent].sum())
                used[column, sign, exponent] = found > 0
                left -= found
        if used[column, 1, 0]:  # -0.0 counts as 0.0.
            used[column, 0, 0] = True

    cells = np.empty(used.sum() * _BINS_PER_EXPONENT, np.int64)
    counts, filled = np.empty_like(cells), 0
    lanes = tables.reshape(-1, _LANES)
    for block in np.flatnonzero(used):
        for cell in range(block * _BINS_PER_EXPONENT, (block + 1) * _BINS_PER_EXPONENT):
            count = _take(lanes, cell) + (0 if cell % _BINS else _take(lanes, cell + _NEGATIVE))
            if count and block & _NOT_FINITE != _NOT_FINITE:
                cells[filled], counts[filled] = cell, count
                filled += 1
    return cells[:filled].copy(), counts[:filled].copy()


@compiled
def _take(lanes: Any, cell: int) -> int:
    count = 0
    for lane in range(_LANES):
        if lanes[cell, lane]:  # Writing would give an unused page memory.
            count += lanes[cell, lane]
            lanes[cell, lane] = 0
    return count
