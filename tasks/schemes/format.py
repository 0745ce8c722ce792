"""Format: one way to store numbers as integers. All of that arithmetic is here."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.support.mapped import Mapped

Floats = NDArray[np.floating[Any]]
_LEAST_SCALE, _ONES_LEAST_SCALE, _ONES_LEAST_SYMMETRIC_SCALE = 1e-12, 1e-5, 1e-8


class Granularity(Enum):
    """What shares one scale."""

    TENSOR = "tensor"
    CHANNEL = "channel"
    RUN = "run"
    """The values of one run. The kernel finds their range itself."""


class Grid(NamedTuple):
    """A stored integer q stands for (q - zero_point) * scale."""

    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Format:
    bits: int
    signed: bool = True
    symmetric: bool = False
    granularity: Granularity = Granularity.TENSOR
    like_one: bool = False
    """Whether it follows ONE's quantizer, which has a least scale and rounds a half upwards."""
    least_range: float = 0.0

    @property
    def dtype(self) -> str:
        """The type that stores it."""
        return f"{'' if self.signed else 'u'}int{8 * math.ceil(self.bits / 8)}"

    @property
    def limits(self) -> tuple[int, int]:
        half = 1 << (self.bits - 1)
        if self.symmetric:  # Where the stored type has room, the grid reaches a power of two.
            largest = min(half, int(np.iinfo(self.dtype).max))
            return -largest, largest
        return (-half, half - 1) if self.signed else (0, 2 * half - 1)

    @property
    def headroom(self) -> int:
        """How many times too wide a range should be. Beyond 8 bits, clipping costs far more."""
        return 1 << max(0, (self.bits - 8) // 4)

    def step(self, low: float, high: float) -> float:
        """The scale for a range, which is widened to hold zero."""
        low, high, (first, last) = min(0.0, low), max(0.0, high), self.limits
        high = max(high, low + self.least_range)
        return max(-low, high) / last if self.symmetric else (high - low) / (last - first)

    def noise(self, low: float, high: float) -> float:
        """The power of the error that rounding adds to values in that range."""
        return self.step(low, high) ** 2 / 12

    def grid(self, low: float, high: float, scale_type: str = "float32") -> Grid:
        step, below, (first, last) = (
            self.step(float(low), float(high)),
            -min(0.0, float(low)),
            self.limits,
        )
        if not self.like_one:
            scale = float(storable(np.array(step or 1.0), scale_type))
            zero = min(round(first + below / scale), last)
        else:
            scale = max(step, _ONES_LEAST_SYMMETRIC_SCALE if self.symmetric else _ONES_LEAST_SCALE)
            place = below / scale if scale > step else float(np.float32(below / scale))
            scale, zero = float(np.float32(scale)), first + math.floor(place + 0.5)
        return Grid(self.dtype, scale, 0 if self.symmetric else zero)

    def quantize(self, values: NDArray[Any], scale: Any, zero_point: int = 0) -> NDArray[Any]:
        steps = np.asarray(values / scale)
        if self.like_one:
            steps = np.asarray(np.floor(steps + zero_point + 0.5))
        else:
            np.rint(steps, out=steps)
            steps += zero_point
        return np.asarray(np.clip(steps, *self.limits, out=steps), self.dtype)

    def weight_scales(self, weights: Floats, axis: int | None) -> tuple[Floats, int]:
        """Those that reach the largest weights, and the zero point.

        There is one for each channel along `axis` or, without that, one for all.
        """
        if not self.symmetric:
            _, scale, zero = self.grid(weights.min(), weights.max())
            return np.array(scale), zero
        others = tuple(i for i in range(weights.ndim) if axis is None or i != axis % weights.ndim)
        largest = np.maximum(weights.max(others, initial=0), -weights.min(others, initial=0))
        return np.asarray(np.asarray(largest, float) / self.limits[1]), 0

    def round_weights(
        self, weights: Floats, axis: int | None, least_scales: Any = 0.0
    ) -> "QuantizedWeight":
        """Each to its nearest step."""
        axis = axis if self.granularity is Granularity.CHANNEL else None
        scales, zero = self.weight_scales(weights, axis)
        least = np.max(least_scales, initial=0) if axis is None else least_scales
        scales = storable(np.maximum(scales, least), weights.dtype.name)
        steps = along(scales.astype(np.float32), axis, weights.ndim)
        return QuantizedWeight(self.quantize(weights, steps, zero), scales, zero, self, axis)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A layer's weights, as a writer stores them."""

    integers: NDArray[Any] | Mapped
    scales: Floats
    zero_point: int
    format: Format
    axis: int | None
    """The one that the scales run along."""

    def with_least_scales(self, least: Floats) -> "QuantizedWeight":
        """Itself, unless some of its scales are finer."""
        if self.axis is None or (least <= self.scales).all():
            return self
        scales = storable(np.maximum(self.scales, least), self.scales.dtype.name)
        stretch = along(scales / self.scales, self.axis, len(self.integers.shape))
        integers = self.format.quantize(np.asarray(self.integers), stretch)
        return QuantizedWeight(integers, scales, self.zero_point, self.format, self.axis)


def storable(scales: Floats, scale_type: str) -> Floats:
    limits = np.finfo(scale_type)
    least = max(_LEAST_SCALE, float(limits.smallest_subnormal))
    return np.asarray(np.clip(scales, least, limits.max), scale_type)


def least_scales_for(bias: Floats, input_scale: float, bits: int = 32) -> Floats:
    """A bias is stored in units of both scales. Beside tiny weights, it would overflow its bits.

    Half of their range is left for the products that are added to it.
    """
    return np.asarray(np.abs(bias.astype(float)) / (input_scale * 2.0 ** (bits - 2)))


def along(values: Floats, axis: int | None, rank: int) -> Floats:
    """Shaped to broadcast along that axis."""
    shape = () if axis is None else (-1, *[1] * (rank - 1 - axis % rank))
    shaped: Floats = values.reshape(shape)
    return shaped
