"""Precision: how many bits a quantized model spends, and where."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    dtype: str = "int8"
    """The activations' type."""
    weight_bits: int = 8
    """Weights are stored as int8, with a scale per channel, and use this many of its bits."""
    in_float: frozenset[str] = frozenset()
    """The outputs of the operators that are not quantized."""
