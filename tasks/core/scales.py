"""A range's scale and zero point, by the arithmetic of ONE's quantizer."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.grid import Grid


def scale_and_zero_point(minimum: float, maximum: float, dtype: str) -> tuple[float, int]:
    """uint8 and int8 are asymmetric, 128 apart; int16 is symmetric."""
    low, high = min(0.0, float(minimum)), max(0.0, float(maximum))
    if dtype == "int16":
        return float(np.float32(max(max(-low, high) / 32767, 1e-8))), 0
    scale = (high - low) / 255
    if scale < 1e-5:
        scale = 1e-5
        zero = -low / scale
    else:
        zero = 255 if maximum < 0 else float(np.float32(-low / scale))
    return float(np.float32(scale)), math.floor(zero + 0.5) - (128 if dtype == "int8" else 0)


def unsigned_grid(minimum: float, maximum: float) -> Grid:
    return Grid("uint8", *scale_and_zero_point(minimum, maximum, "uint8"))


def unsigned_steps(weights: NDArray[Any], grid: Grid) -> NDArray[Any]:
    """They are counted from the grid's low end, so a half is rounded upwards."""
    return np.asarray(np.clip(np.floor(weights / grid.scale + grid.zero_point + 0.5), 0, 255))
