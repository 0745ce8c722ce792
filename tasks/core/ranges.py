"""Ranges: one (min, max) per tensor, which is what a quantizer needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.core.selection import Names, choose_tensors, find_tensor
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.models.subgraphs import unentered
from calispan.tasks.support.errors import CalispanError, listing, plural, require
from calispan.tasks.support.text_table import html_table, number, text_table

if TYPE_CHECKING:
    import pandas

# Too wide for any network; or far wider than the rest of this one and below zero, as a mask is.
ABSURD_WIDTH, _SUSPECT_WIDTH, _TIMES_TYPICAL = 1e6, 1e4, 500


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
        one_sided = self.maxima.astype(float) * _TIMES_TYPICAL <= -self.minima
        suspect = one_sided & (width >= max(_SUSPECT_WIDTH, _TIMES_TYPICAL * typical))
        cases = {
            "unobserved": np.isnan(self.minima),
            "infinite": np.isinf(self.minima) | np.isinf(self.maxima),
            "inverted": width < 0,
            "zero-width": width == 0,
            "absurdly wide": suspect | (width >= ABSURD_WIDTH),
        }
        return list(np.select(list(cases.values()), list(cases), "").tolist())

    def select(
        self, name: Names = None, *, pattern: Names = None, op_type: Names = None
    ) -> "Ranges":
        """The tensors that meet every condition, as in `Runs.select`.

        Args:
            name: One or more names or keys.
            pattern: One or more shell wildcards, such as "*conv*".
            op_type: One or more operators, in any letter case.
        """
        columns = choose_tensors(self.tensors, name, pattern, op_type)
        return replace(
            self,
            tensors=tuple(self.tensors[column] for column in columns),
            minima=self.minima[columns],
            maxima=self.maxima[columns],
            corrected=frozenset(i for i, c in enumerate(columns) if c in self.corrected),
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """One row per tensor, indexed by its name or, if it has none, its key."""
        pandas = require("pandas", "notebook")
        index = pandas.Index([tensor.label for tensor in self.tensors], name="tensor")
        return pandas.DataFrame(self.rows(), index).assign(min=self.minima, max=self.maxima)

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[str]:
        return (tensor.label for tensor in self.tensors)

    def __contains__(self, name: object) -> bool:
        return any(name in (tensor.name, str(tensor.key)) for tensor in self.tensors)

    def __getitem__(self, name: str) -> tuple[float, float]:
        """A tensor's (min, max), by its name or key."""
        column = find_tensor(self.tensors, name)
        return float(self.minima[column]), float(self.maxima[column])

    def __repr__(self) -> str:
        return f"<Ranges: {self._title}>"

    def __str__(self) -> str:
        return text_table(self.rows())

    def _repr_html_(self) -> str:
        return html_table(f"Ranges: {self._title}", self.rows())

    @property
    def _title(self) -> str:
        return f"{plural(len(self), 'tensor')} by {self.method}, from {plural(self.runs, 'run')}"

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                **tensor.row(),
                "min": number(low),
                "max": number(high),
                "flag": flag,
            }
            for tensor, low, high, flag in zip(
                self.tensors, self.minima, self.maxima, self.flags, strict=True
            )
        ]


def correct(
    ranges: Ranges, corrections: Mapping[str, tuple[float, float]], strictly: bool = False
) -> Ranges:
    minima, maxima, columns = ranges.minima.copy(), ranges.maxima.copy(), set(ranges.corrected)
    for name, (low, high) in corrections.items():
        if not -float(FLT_MAX) <= low <= high <= float(FLT_MAX):
            raise CalispanError(f"Cannot set {name} to {low:g},{high:g}. Give finite MIN <= MAX.")
        column = find_tensor(ranges.tensors, name, strictly)
        minima[column], maxima[column] = low, high
        columns.add(column)
    return replace(ranges, minima=minima, maxima=maxima, corrected=frozenset(columns))


def check_usable(ranges: Ranges, needed: NDArray[np.bool_] | bool, quantizer: str) -> None:
    """Refuse an export that lacks a range which its quantizer needs."""
    lacking = unusable(ranges, needed)
    if lacking:
        raise CalispanError(
            f"{quantizer} needs a finite range for {lacking}. Correct each with "
            "--set NAME=MIN,MAX, or record without the samples that cause it."
        )


def by_name(ranges: Ranges) -> list[tuple[Tensor, float, float]]:
    """The usable ones. Where subgraphs use the same name, its range covers them all."""
    found: dict[str, tuple[Tensor, float, float]] = {}
    for column in np.flatnonzero(ranges.usable):
        tensor, low, high = ranges.tensors[column], ranges.minima[column], ranges.maxima[column]
        first, lowest, highest = found.get(tensor.name, (tensor, low, high))
        found[tensor.name] = first, min(low, lowest), max(high, highest)
    return list(found.values())


def unusable(ranges: Ranges, among: NDArray[np.bool_] | bool = True) -> str:
    """In words, and without the subgraphs that no sample entered."""
    flags = ranges.flags
    entered = ~unentered(ranges.tensors, ~np.isnan(ranges.minima))
    columns = np.flatnonzero(~ranges.usable & among & entered)
    return listing((f"{ranges.tensors[i]}, which is {flags[i]}" for i in columns), 10)
