"""Add one sample to each channel's figures, in compiled loops."""

from typing import Any

import numpy as np

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.statistics.compiling import compiled
from calispan.tasks.statistics.fixed_point import BITS, DIGITS, LOWEST_TOP

_BASE = 2.0**BITS
_SCALES = _BASE ** -np.arange(LOWEST_TOP, 1.0 - LOWEST_TOP)
_SPLITTER = 2.0**29 + 1  # Leaves the upper 24 bits of a float64, by Veltkamp's method.
_LANES = 32


@compiled
def add_sample(
    values: Any, inner: int, counts: Any, minima: Any, maxima: Any, tops: Any, digits: Any
) -> None:
    """`values` is flat, and moves on to the next channel after every `inner` of them."""
    channels = len(counts)
    # A processor can add many values at once only if each goes into a total of its own. So a
    # channel whose values lie side by side is spread over several lanes.
    lanes = min(inner, _LANES)
    sums = np.zeros((4, channels * lanes))
    low, high = np.full(channels * lanes, FLT_MAX), np.full(channels * lanes, -FLT_MAX)
    if inner == lanes:
        for start in range(0, len(values), channels * lanes):
            _add_row(values, start, channels * lanes, 0, sums, low, high)
    else:
        for row in range(len(values) // inner):
            for start in range(0, inner, lanes):
                length, first = min(lanes, inner - start), row % channels * lanes
                _add_row(values, row * inner + start, length, first, sums, low, high)

    for channel in range(channels):
        count = total = upper = lower = 0.0
        least, most = FLT_MAX, -FLT_MAX
        for lane in range(channel * lanes, (channel + 1) * lanes):
            count, total = count + sums[0, lane], total + sums[1, lane]
            upper, lower = upper + sums[2, lane], lower + sums[3, lane]
            least, most = min(least, low[lane]), max(most, high[lane])
        if count:
            minima[channel] = min(least, minima[channel]) if counts[channel] else least
            maxima[channel] = max(most, maxima[channel]) if counts[channel] else most
            counts[channel] += int(count)
            _add_term(total, tops, digits, channel, 0)
            _add_term(upper, tops, digits, channel, 1)
            _add_term(lower, tops, digits, channel, 1)


@compiled
def _add_row(
    values: Any, start: int, length: int, first: int, sums: Any, low: Any, high: Any
) -> None:
    """Squares are summed in two halves. Where values are close together, both are then exact."""
    for i in range(length):
        value, lane = values[np.uint64(start + i)], np.uint64(first + i)
        counted = (value > -FLT_MAX) & (value <= FLT_MAX)
        x = np.float64(value) if counted else 0.0
        square = x * x
        spread = square * _SPLITTER
        upper = spread - (spread - square)
        sums[0, lane] += 1.0 if counted else 0.0
        sums[1, lane] += x
        sums[2, lane] += upper
        sums[3, lane] += square - upper
        low[lane] = value if counted & (value < low[lane]) else low[lane]
        high[lane] = value if counted & (value > high[lane]) else high[lane]


@compiled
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
