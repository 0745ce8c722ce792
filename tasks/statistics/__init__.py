"""The list of statistics. Each is the class `STATISTIC` in the module of its name."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # The command line reads this list, and must start without NumPy.
    from calispan.tasks.core.statistic import Statistic


class Option(NamedTuple):
    noun: str
    help: str


ALWAYS = ("extremes",)
OPTIONAL = {
    "histograms": Option("histograms", "Also count all values"),
    "per_channel": Option("per-channel figures", "Also keep each channel's extremes and moments"),
}
INTERNAL = ("gram", "layer_channels", "rotated_channels")
"""Those that only `quantize` asks for."""


def statistic_named(name: str) -> "type[Statistic]":
    found: type[Statistic] = import_module(f"{__name__}.{name}").STATISTIC
    return found


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"
