"""Add one sample to each channel's figures, in compiled loops.

A channel's values are summed as distances from one of them, its origin. Where they lie close
together, the variance would otherwise be lost in the rounding of their squares.
"""

from typing import Any

import numpy as np

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.statistics.fixed_point import BITS, DIGITS, LOWEST_TOP
from calispan.tasks.support.compiling import (
    AHEAD,
    LINE,
    compiled,
    for_finite_values,
    inlined,
    prefetch,
)

_BASE = 2.0**BITS
_SCALES = _BASE ** -np.arange(LOWEST_TOP, 1.0 - LOWEST_TOP)
_SPLITTER = 2.0**29 + 1  # Leaves the upper 24 bits of a float64, by Veltkamp's method.
# A processor adds many values at once only in loops of about this length.
_FEWEST_LANES = 128
_BLOCK = 512  # In values.
_COUNT, _ORIGIN, _SUM, _SQUARES = range(4)


@compiled
def add_sample(
    values: Any,
    inner: int,
    tame: bool,
    counts: Any,
    minima: Any,
    maxima: Any,
    tops: Any,
    digits: Any,
) -> None:
    """`values` is flat, and moves on to the next channel after every `inner` of them."""
    channels = len(counts)
    sums, ends = np.zeros((4, channels)), np.empty((2, channels), np.float32)
    if not tame:
        _sum_with_care(values, inner, sums, ends)
    else:
        for channel in range(channels):
            sums[_COUNT, channel] = len(values) // channels
            sums[_ORIGIN, channel] = ends[0, channel] = ends[1, channel] = values[channel * inner]
        if inner > 1:
            _sum_runs(values, inner, sums, ends)
        else:
            _sum_rows(values, sums, ends)

    for channel in range(channels):
        count, origin, total = sums[_COUNT, channel], sums[_ORIGIN, channel], sums[_SUM, channel]
        if count:
            low, high = ends[0, channel], ends[1, channel]
            minima[channel] = min(low, minima[channel]) if counts[channel] else low
            maxima[channel] = max(high, maxima[channel]) if counts[channel] else high
            counts[channel] += int(count)
            square = origin * origin
            upper = square * _SPLITTER - (square * _SPLITTER - square)
            rest = count * (square - upper) + 2 * origin * total + sums[_SQUARES, channel]
            _add_term(count * origin + total, tops, digits, channel, 0)
            _add_term(count * upper, tops, digits, channel, 1)
            _add_term(rest, tops, digits, channel, 1)


@compiled
def _sum_with_care(values: Any, inner: int, sums: Any, ends: Any) -> None:
    for run in range(len(values) // inner):
        channel = run % sums.shape[1]
        for place in range(run * inner, (run + 1) * inner):
            value = values[place]
            if -FLT_MAX < value <= FLT_MAX:
                if not sums[_COUNT, channel]:
                    sums[_ORIGIN, channel] = ends[0, channel] = ends[1, channel] = value
                distance = value - sums[_ORIGIN, channel]
                sums[_COUNT, channel] += 1
                sums[_SUM, channel] += distance
                sums[_SQUARES, channel] += distance * distance
                ends[0, channel] = min(ends[0, channel], value)
                ends[1, channel] = max(ends[1, channel], value)


@for_finite_values
def _sum_runs(values: Any, inner: int, sums: Any, ends: Any) -> None:
    """The extremes are found among integers, since the compiler compares floats one by one."""
    bits, keys = values.view(np.int32), ends.view(np.int32)
    for run in range(len(values) // inner):
        channel, start = run % sums.shape[1], np.uint64(run * inner)
        low, high = _in_order(keys[0, channel]), _in_order(keys[1, channel])
        origin, total, squares = sums[_ORIGIN, channel], 0.0, 0.0
        for first in range(start, start + np.uint64(inner), np.uint64(_BLOCK)):
            length = min(np.uint64(_BLOCK), start + np.uint64(inner) - first)
            _ask_ahead(values, first, length)
            for place in range(length):
                distance, key = values[first + place] - origin, _in_order(bits[first + place])
                total, squares = total + distance, squares + distance * distance
                low, high = min(low, key), max(high, key)
        sums[_SUM, channel] += total
        sums[_SQUARES, channel] += squares
        keys[0, channel], keys[1, channel] = _in_order(low), _in_order(high)


@inlined
def _ask_ahead(values: Any, start: Any, length: Any) -> None:
    """In a loop of its own, since the compiler uses no vectors in a loop that prefetches."""
    for at in range(start, start + length, np.uint64(LINE)):
        prefetch(values, at + np.uint64(AHEAD))


@inlined
def _in_order(bits: Any) -> Any:
    """From a float's bits to an integer that sorts as the float does, and back."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@for_finite_values
def _sum_rows(values: Any, sums: Any, ends: Any) -> None:
    """Each place in a row is a lane with totals of its own. Four rows are added at a time."""
    channels = sums.shape[1]
    width = min(-(-_FEWEST_LANES // channels) * channels, len(values))
    origins, totals, squares = np.empty(width), np.zeros(width), np.zeros(width)
    lows, highs = values[:width].copy(), values[:width].copy()
    for first in range(0, width, channels):
        for channel in range(np.uint64(channels)):
            origins[np.uint64(first) + channel] = sums[_ORIGIN, channel]
    whole, step = len(values) - len(values) % (4 * width), np.uint64(width)
    for start in range(np.uint64(0), np.uint64(whole), np.uint64(4 * width)):
        _ask_ahead(values, start, np.uint64(4 * width))
        for lane in range(step):
            at, origin = start + lane, origins[lane]
            a, b, c, d = (
                values[at],
                values[at + step],
                values[at + step + step],
                values[at + step + step + step],
            )
            w, x, y, z = a - origin, b - origin, c - origin, d - origin
            totals[lane] += (w + x) + (y + z)
            squares[lane] += (w * w + x * x) + (y * y + z * z)
            lows[lane] = min(lows[lane], min(min(a, b), min(c, d)))
            highs[lane] = max(highs[lane], max(max(a, b), max(c, d)))
    for start in range(whole, len(values), width):
        for lane in range(np.uint64(min(width, len(values) - start))):
            a = values[np.uint64(start) + lane]
            totals[lane] += a - origins[lane]
            squares[lane] += (a - origins[lane]) ** 2
            lows[lane], highs[lane] = min(lows[lane], a), max(highs[lane], a)
    for first in range(0, width, channels):
        for channel in range(np.uint64(channels)):
            own = np.uint64(first) + channel
            sums[_SUM, channel] += totals[own]
            sums[_SQUARES, channel] += squares[own]
            ends[0, channel] = min(ends[0, channel], lows[own])
            ends[1, channel] = max(ends[1, channel], highs[own])


@inlined
def _add_term(term: float, tops: Any, digits: Any, channel: int, power: int) -> None:
    scaled = term * _SCALES[tops[channel, power] - LOWEST_TOP]
    while abs(scaled) >= _BASE:
        scaled /= _BASE
        tops[channel, power] += 1
        for place in range(DIGITS - 1, 0, -1):
            digits[channel, power, place] = digits[channel, power, place - 1]
        digits[channel, power, 0] = 0
    for place in range(DIGITS):
        digit = np.int64(scaled)
        digits[channel, power, place] += digit
        scaled = (scaled - digit) * _BASE


@compiled
def add_upper_triangles(squares: Any, sums: Any) -> None:
    """Row after row, for each group. The values are whole numbers."""
    for group in range(len(squares)):
        start, width = 0, squares.shape[1]
        for row in range(width):
            given, own = squares[group, row, row:], sums[group, start : start + width - row]
            for place in range(width - row):
                own[place] += np.int64(given[place])
            start += width - row
