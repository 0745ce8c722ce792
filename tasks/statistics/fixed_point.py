"""Sums of floats that come out the same in any order and grouping.

Every number is cut into digits of 28 bits, on a grid that all numbers share. A sum keeps the totals
of its 4 highest digits, with no carry between them, and `top` says where on the grid those lie. So
it is `sum(digits[k] * 2 ** (28 * (top - k)))`, and holds at least 85 bits of its largest term.
"""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

BITS, DIGITS = 28, 4
LOWEST_TOP = -12  # Below the square of the smallest float32.
Sums = tuple[NDArray[np.int8], NDArray[np.int64]]
"""Tops, and digits on one more axis."""


def zeros(*shape: int) -> Sums:
    return np.full(shape, LOWEST_TOP, np.int8), np.zeros((*shape, DIGITS), np.int64)


def total(tops: NDArray[np.int8], digits: NDArray[np.int64]) -> Sums:
    """Add sums up along the first axis."""
    top = tops.max(axis=0)
    shifts, found = top - tops, np.zeros(digits.shape[1:], np.int64)
    for shift in range(min(DIGITS, shifts.max(initial=0) + 1)):
        aligned = digits[..., : DIGITS - shift] * (shifts == shift)[..., np.newaxis]
        found[..., shift:] += aligned.sum(axis=0)
    return top, found


def approximate(tops: NDArray[np.int8], digits: NDArray[np.int64]) -> NDArray[np.float64]:
    exponents = BITS * (tops[..., np.newaxis] - np.arange(DIGITS))
    return np.asarray(np.ldexp(digits.astype(float), exponents).sum(axis=-1))


def exact(top: Any, digits: NDArray[np.int64]) -> Fraction:
    whole = sum(digit << BITS * place for place, digit in enumerate(digits[::-1].tolist()))
    return whole * Fraction(2) ** (BITS * (int(top) + 1 - DIGITS))
