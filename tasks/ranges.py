"""Ranges: one (min, max) per tensor, which is what a quantizer needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.errors import CalispanError, listing, plural
from calispan.tasks.minmax import FLT_MAX
from calispan.tasks.tensors import Tensor
from calispan.tasks.text_table import text_table

# Too wide for any network; or far wider than the rest of this one, as an attention mask is.
_ABSURD_WIDTH, _SUSPECT_WIDTH, _TIMES_TYPICAL = 1e6, 1e4, 500


@dataclass(frozen=True, eq=False, repr=False)
class Ranges:
    """One range per tensor. Both ends are NaN for a tensor that was never observed."""

    tensors: tuple[Tensor, ...]
    minima: NDArray[np.float32]
    maxima: NDArray[np.float32]
    method: str
    options: Mapping[str, Any] = field(default_factory=dict)
    runs: int = 0
    model_digest: str = ""
    corrected: frozenset[int] = frozenset()

    @property
    def usable(self) -> NDArray[np.bool_]:
        """Which ranges a quantizer can be given."""
        return np.isfinite(self.minima) & np.isfinite(self.maxima) & (self.minima <= self.maxima)

    @property
    def flags(self) -> list[str]:
        """Why each range will quantize badly, or ""."""
        with np.errstate(invalid="ignore"):
            width = self.maxima.astype(float) - self.minima
        ordinary = width[self.usable & (width > 0)]
        typical = np.median(ordinary) if len(ordinary) else np.inf
        too_wide = min(_ABSURD_WIDTH, max(_SUSPECT_WIDTH, _TIMES_TYPICAL * typical))
        cases = {
            "unobserved": np.isnan(self.minima),
            "infinite": np.isinf(self.minima) | np.isinf(self.maxima),
            "inverted": width < 0,
            "zero-width": width == 0,
            "absurdly wide": width >= too_wide,
        }
        return list(np.select(list(cases.values()), list(cases), "").tolist())

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, name: str) -> tuple[float, float]:
        """A tensor's (min, max), by its name or key."""
        column = find_tensor(self.tensors, name)
        return float(self.minima[column]), float(self.maxima[column])

    def __repr__(self) -> str:
        return f"<Ranges: {self._title}>"

    def __str__(self) -> str:
        return text_table(self.rows())

    @property
    def _title(self) -> str:
        return f"{plural(len(self), 'tensor')} by {self.method}, from {plural(self.runs, 'run')}"

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                **tensor.row(),
                "min": None if np.isnan(low) else float(low),
                "max": None if np.isnan(high) else float(high),
                "flag": flag,
            }
            for tensor, low, high, flag in zip(
                self.tensors, self.minima, self.maxima, self.flags, strict=True
            )
        ]


def correct(ranges: Ranges, corrections: Mapping[str, tuple[float, float]]) -> Ranges:
    minima, maxima, columns = ranges.minima.copy(), ranges.maxima.copy(), set(ranges.corrected)
    for name, (low, high) in corrections.items():
        if not -float(FLT_MAX) <= low <= high <= float(FLT_MAX):
            raise CalispanError(f"Cannot set {name} to {low:g},{high:g}. Give finite MIN <= MAX.")
        column = find_tensor(ranges.tensors, name)
        minima[column], maxima[column] = low, high
        columns.add(column)
    return replace(ranges, minima=minima, maxima=maxima, corrected=frozenset(columns))


def find_tensor(tensors: tuple[Tensor, ...], name: str) -> int:
    found = [i for i, tensor in enumerate(tensors) if tensor.name == name]
    found = found or [i for i, tensor in enumerate(tensors) if str(tensor.key) == name]
    if len(found) > 1:
        keys = listing(tensors[i].key for i in found)
        raise CalispanError(f"Several tensors are named '{name}'. Use a key: {keys}.")
    if not found:
        close = get_close_matches(name, [tensor.label for tensor in tensors])
        hint = f"Did you mean {listing(close)}?" if close else "Use a key, such as op_3."
        nameless = "" if any(t.name for t in tensors) else " These runs need --model to have names."
        raise CalispanError(f"No float tensor is named '{name}'. {hint}{nameless}")
    return found[0]


def check_usable(ranges: Ranges, needed: NDArray[np.bool_] | bool, quantizer: str) -> None:
    """Refuse an export that lacks a range which its quantizer needs."""
    lacking = unusable(ranges, needed)
    if lacking:
        raise CalispanError(
            f"{quantizer} needs a finite range for {lacking}. Correct each with "
            "--set NAME=MIN,MAX, or record without the samples that cause it."
        )


def unusable(ranges: Ranges, among: NDArray[np.bool_] | bool = True) -> str:
    flags = ranges.flags
    columns = np.flatnonzero(~ranges.usable & among)
    return listing((f"{ranges.tensors[i]}, which is {flags[i]}" for i in columns), 10)
