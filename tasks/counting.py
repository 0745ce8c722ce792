"""Count values into histograms, in a compiled loop that releases the GIL."""

import mmap
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from calispan.tasks.histograms import BINS, NEGATIVE, Histograms
from calispan.tasks.minmax import as_float32

# Adding to one counter again and again stalls the processor, and half of a ReLU's values are
# zero. So zeros take turns among spare counters, as do the values that are not counted.
_TURNS = 32
_ZEROS, _IGNORED, _WIDTH = BINS, BINS + _TURNS, BINS + 2 * _TURNS
_BLOCK = 1024
_MAGNITUDE, _NOT_FINITE, _MASK_BITS = NEGATIVE - 1, 0x7F80, 0xFF7FFFFF


class Counter:
    """One thread's counts for every tensor."""

    def __init__(self, tensors: int) -> None:
        self.tensors = tensors
        # Few bins are ever used. Unlike NumPy's huge pages, a plain map takes memory only there.
        memory = mmap.mmap(-1, tensors * _WIDTH * 8)
        self._tables = np.frombuffer(memory, np.int64).reshape(tensors, _WIDTH)
        # Each tensor's smallest and largest magnitude so far, so that only those bins are read.
        self._spans = np.tile(np.array([_NOT_FINITE, 0], np.int32), (tensors, 1))
        self._slots = np.empty(_BLOCK, np.uint32)

    def add(self, column: int, values: NDArray[Any]) -> None:
        bits = as_float32(values).ravel().view(np.uint32)
        bits.flags.writeable = False  # One array type, so one compilation.
        _count(bits, self._tables[column], self._spans[column], self._slots)

    def drain(self) -> Histograms:
        """Everything counted since the last call."""
        return Histograms(*_drain(self._tables, self._spans))


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # No folder is writable, as in some containers.
        return numba.njit(function, nogil=True)


@_compiled
def _count(bits: Any, table: Any, span: Any, slots: Any) -> None:
    # Each step is cast back to 32 bits and has no branch, or the loop would not be vectorised.
    u32 = np.uint32
    below_lowest, highest = u32(span[0] - 1), u32(span[1])
    for start in range(0, len(bits), _BLOCK):
        block = bits[start : start + _BLOCK]
        for i in range(len(block)):
            top = u32(block[i] >> 16)
            magnitude = u32(top & _MAGNITUDE)
            ignored = u32((magnitude >= u32(_NOT_FINITE)) | (block[i] == u32(_MASK_BITS)))
            magnitude = u32(magnitude & u32(ignored - u32(1)))
            ordinary = u32(u32(magnitude == u32(0)) - u32(1))  # All ones, or none.
            spare = u32(u32(_ZEROS) + u32(ignored * u32(_TURNS)) + u32(u32(i) & u32(_TURNS - 1)))
            slots[i] = u32(top & ordinary) | u32(spare & ~ordinary)
            below_lowest = min(below_lowest, u32(magnitude - u32(1)))  # Zero wraps round.
            highest = max(highest, magnitude)
        for i in range(len(block)):
            table[slots[i]] += 1
    span[0], span[1] = below_lowest + 1, highest


@_compiled
def _drain(tables: Any, spans: Any) -> tuple[Any, Any]:
    room = 0
    for lowest, highest in spans:
        room += 1 + 2 * max(0, highest + 1 - lowest)
    cells, counts, used = np.empty(room, np.int64), np.empty(room, np.int64), 0
    for column in range(len(tables)):
        table, lowest, highest = tables[column], spans[column, 0], spans[column, 1]
        for spare in range(_ZEROS, _IGNORED):
            table[0] += table[spare]
            table[spare] = 0
        for first, last in (
            (0, 0),
            (lowest + 0, highest + 0),
            (lowest + NEGATIVE, highest + NEGATIVE),
        ):
            for number in range(first, last + 1):
                if table[number]:
                    cells[used], counts[used] = column * BINS + number, table[number]
                    table[number] = 0
                    used += 1
        spans[column, 0], spans[column, 1] = _NOT_FINITE, 0
    return cells[:used].copy(), counts[:used].copy()
