"""The integer grids that quantized values lie on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
# Half of int32's range is left for the products that are added to a bias.
_MOST_BIAS = 2.0**30
_LEAST_SCALE = 1e-12


class Grid(NamedTuple):
    """A stored integer q stands for (q - zero_point) * scale."""

    dtype: str
    scale: float
    zero_point: int

    def quantize(self, values: NDArray[Any]) -> NDArray[Any]:
        limits = np.iinfo(self.dtype)
        steps = np.rint(np.nan_to_num(values.astype(float)) / self.scale) + self.zero_point
        return np.asarray(np.clip(steps, limits.min, limits.max), self.dtype)


def grid_for(low: float, high: float, dtype: str, scale_type: str = "float32") -> Grid:
    """The range is widened to hold zero. int16 is symmetric."""
    low, high, limits = min(0.0, float(low)), max(0.0, float(high)), np.iinfo(dtype)
    step = max(-low, high) / limits.max if dtype == "int16" else (high - low) / 255
    scale = float(storable(np.array(step or 1.0), scale_type))
    zero = 0 if dtype == "int16" else min(round(limits.min - low / scale), limits.max)
    return Grid(dtype, scale, int(zero))


def storable(scales: Floats, scale_type: str) -> Floats:
    limits = np.finfo(scale_type)
    least = max(_LEAST_SCALE, float(limits.smallest_subnormal))
    return np.asarray(np.clip(scales, least, limits.max), scale_type)


def weight_limit(bits: int) -> int:
    """With 7 bits, two products of 255 and 64 still fit into 16."""
    return 64 if bits == 7 else 127


def weight_scales(weights: Floats, axis: int | None, bits: int) -> Floats:
    """One for each channel along `axis`, or one for all. Zero for a channel that is all zero."""
    others = tuple(i for i in range(weights.ndim) if axis is None or i != axis % weights.ndim)
    largest = np.maximum(weights.max(others, initial=0), -weights.min(others, initial=0))
    return np.asarray(np.asarray(largest, float) / weight_limit(bits))


def fitting_bias(scales: Floats, bias: Floats, input_scale: float) -> Floats:
    """A bias is stored in units of both scales. Beside tiny weights, it would overflow int32."""
    needed = np.abs(bias.astype(float)) / (input_scale * _MOST_BIAS)
    return np.asarray(np.maximum(scales, needed if scales.ndim else needed.max(initial=0)))


def along(values: Floats, axis: int | None, rank: int) -> Floats:
    """Shaped to broadcast along that axis."""
    shape = () if axis is None else (-1, *[1] * (rank - 1 - axis % rank))
    shaped: Floats = values.reshape(shape)
    return shaped


def round_weights(weights: Floats, scales: Floats, axis: int | None, bits: int) -> NDArray[np.int8]:
    steps = np.asarray(weights / along(scales.astype(np.float32), axis, weights.ndim))
    limit = weight_limit(bits)
    return np.asarray(np.clip(np.rint(steps, out=steps), -limit, limit, out=steps), np.int8)
