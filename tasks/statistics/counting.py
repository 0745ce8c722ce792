"""Count values into histograms, in a compiled loop that releases the GIL."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import as_float32
from calispan.tasks.support.compiling import AHEAD, LINE, compiled, prefetch

Cells = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Rising cells, and their counts."""

_BINS, _NEGATIVE = 2**16, 2**15  # A bin is a float's top 16 bits, of which the first is its sign.
_BLOCK = 256  # In values.
_PAIRS_TO_TRY = 32
_MOST_PENDING = 2**32  # Counters are 32 bits wide, to keep them in the cache.
_BINS_PER_EXPONENT, _EXPONENT_OF_ONE, _NOT_FINITE = 128, 127, 255
_SEARCH_ORDER = np.array(
    [0, _NOT_FINITE, *sorted(range(1, _NOT_FINITE), key=lambda e: abs(e - _EXPONENT_OF_ONE))]
)
_MASK_BITS = 0xFF7FFFFF  # -FLT_MAX


class Counter:
    """One thread's counts for every tensor."""

    def __init__(self, tensors: int) -> None:
        # Few bins are ever used. Unlike NumPy's huge pages, a plain map takes memory only there.
        memory = mmap.mmap(-1, tensors * (_BINS + _BLOCK) * 4, access=mmap.ACCESS_COPY)
        self._tables = np.frombuffer(memory, np.uint32).reshape(tensors, _BINS + _BLOCK)
        self._pending = [0] * tensors
        self._spilled: list[Cells] = []

    def add(self, column: int, values: NDArray[Any]) -> None:
        bits = as_float32(values).ravel().view(np.uint32)
        bits.flags.writeable = False  # One array type, so one compilation.
        if self._pending[column] + len(bits) >= _MOST_PENDING:
            self._spilled = self.drain()
        self._pending[column] += _count(bits, self._tables, column)

    def drain(self) -> list[Cells]:
        """Everything counted since the last call, in parts to be added up."""
        found = [*self._spilled, _drain(self._tables, np.array(self._pending, np.int64))]
        self._pending, self._spilled = [0] * len(self._pending), []
        return found


@compiled
def _count(bits: Any, tables: Any, column: int) -> int:
    """Returns how many values are now in the table that were not before.

    Adding to one counter again and again stalls the processor, and half of a ReLU's values are
    zero. So vector instructions count the commonest bin, and send its values to spare counters.
    """
    table, one, mask_bin = tables[column], np.uint32(1), _MASK_BITS >> 16
    before, common = table[mask_bin], _commonest(bits)
    places, alike = np.empty(_BLOCK, np.uint32), np.uint32(0)
    block, line, done = np.uint64(_BLOCK), np.uint64(LINE), len(bits) - len(bits) % _BLOCK
    for start in range(np.uint64(0), np.uint64(done), block):
        for i in range(block):
            place = np.uint32(bits[start + i] >> 16)
            alike = np.uint32(alike + np.uint32(place == common))
            places[i] = np.uint32(_BINS + i) if place == common else place
        for first in range(np.uint64(0), block, line):
            prefetch(bits, start + first + np.uint64(AHEAD))
            for i in range(line):
                table[np.uint64(places[first + i])] += one
    table[common] += alike
    for i in range(done, len(bits)):
        table[bits[i] >> 16] += one
    # Masks are rare, so they are kept out of the loops above.
    masked = 0 if table[mask_bin] == before else (bits == _MASK_BITS).sum()
    table[mask_bin] -= masked
    return len(bits) - masked


@compiled
def _commonest(bits: Any) -> Any:
    """A guess from a few neighbours, by Boyer and Moore's vote. It affects only the speed."""
    found, lead = np.uint32(0), 0
    for i in range(0, len(bits) - 1, (len(bits) // _PAIRS_TO_TRY) | 1):
        place = np.uint32(bits[i] >> 16)
        if place == bits[i + 1] >> 16:
            found = found if lead else place
            lead += 1 if place == found else -1
    return found


@compiled
def _drain(tables: Any, pending: Any) -> tuple[Any, Any]:
    """Empty the tables, reading outwards from 1.0 only until every value is accounted for."""
    used = np.zeros((len(tables), 2, _NOT_FINITE + 1), np.bool_)
    for column, left in enumerate(pending):
        for exponent in _SEARCH_ORDER:
            for sign in range(2 if left else 0):
                start = sign * _NEGATIVE + exponent * _BINS_PER_EXPONENT
                found = np.int64(tables[column, start : start + _BINS_PER_EXPONENT].sum())
                used[column, sign, exponent] = found > 0
                left -= found
        if used[column, 1, 0]:  # -0.0 counts as 0.0.
            used[column, 0, 0] = True
            tables[column, 0] += tables[column, _NEGATIVE]
            tables[column, _NEGATIVE] = 0

    cells = np.empty(used.sum() * _BINS_PER_EXPONENT, np.int64)
    counts, filled = np.empty_like(cells), 0
    for block in np.flatnonzero(used):
        for cell in range(block * _BINS_PER_EXPONENT, (block + 1) * _BINS_PER_EXPONENT):
            column, place = divmod(cell, _BINS)
            count, tables[column, place] = tables[column, place], 0
            if count and block & _NOT_FINITE != _NOT_FINITE:
                cells[filled], counts[filled] = cell, count
                filled += 1
    return cells[:filled].copy(), counts[:filled].copy()
