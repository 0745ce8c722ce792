"""Ways to turn runs into one range per tensor."""

from typing import Any

DTYPES = {"uint8": 8, "int8": 8, "int16": 16}
"""The target types, with their bits."""

_TARGET = {"dtype": "int8", "symmetric": None}
METHODS: dict[str, dict[str, Any]] = {
    "minmax": {},
    "percentile": {"min_percentile": 1.0, "max_percentile": 99.0},
    "moving-average": {"moving_avg_batch": 16, "moving_avg_const": 0.1},
    "mse": _TARGET,
    "entropy": _TARGET,
    "value-percentile": {"min_percentile": 0.01, "max_percentile": 99.99},
}
"""Each method's options, with their defaults."""

HISTOGRAM_METHODS = ("mse", "entropy", "value-percentile")
