"""Runs: what was observed in each sample, which every result format encodes."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.labelled import labelled
from calispan.tasks.core.selection import Indices, Names, among, choose_tensors, find_tensor
from calispan.tasks.core.statistic import Arrays, Statistic
from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.support.errors import CalispanError, listing, plural
from calispan.tasks.support.text_table import html_table, number, text_table

if TYPE_CHECKING:
    import xarray

ORIGINS = ("sample", "dataset", "file", "model_digest")


class Channels(NamedTuple):
    """One tensor's figures over all runs, with an entry per channel. NaN if no value counted."""

    axis: int | None
    minima: NDArray[np.float32]
    maxima: NDArray[np.float32]
    means: NDArray[np.float64]
    variances: NDArray[np.float64]


@dataclass(frozen=True, eq=False, repr=False)
class Runs:
    """A (min, max) for each run and tensor, in dataset order. A run is one sample."""

    tensors: tuple[Tensor, ...]
    origins: Arrays
    """Where each run came from: one array for each of `ORIGINS`."""
    statistics: Mapping[str, Statistic]
    open_lazily: Callable[[], Arrays] | None = None
    """For a whole run store, gives its arrays without loading them."""
    recordings: tuple[Mapping[str, Any], ...] = ()
    """How each job that contributed runs made them."""

    @cached_property
    def arrays(self) -> Arrays:
        """Every array with an entry per run, by its name in the run store."""
        tables: list[Any] = [self.origins, *(each.tables for each in self.statistics.values())]
        return ChainMap(*tables)

    @property
    def histograms(self) -> Any:
        """Each tensor's values over all of these runs, or None if they were not counted."""
        return self.statistics.get("histograms")

    @property
    def minima(self) -> NDArray[np.float32]:
        """Runs by tensors; NaN where the tensor was not observed."""
        return self.arrays["min"]

    @property
    def maxima(self) -> NDArray[np.float32]:
        """Runs by tensors; NaN where the tensor was not observed."""
        return self.arrays["max"]

    @property
    def observed(self) -> NDArray[np.bool_]:
        """Runs by tensors; false where the tensor held no value that counts."""
        return ~np.isnan(self.minima)

    @property
    def nonfinite(self) -> NDArray[np.int32]:
        """How many NaNs and infinities each tensor held in each run, or -1 if unknown."""
        return self.arrays["nonfinite"]

    @property
    def samples(self) -> NDArray[np.int64]:
        """Each run's index in its dataset or, for ONE's formats, in its result file."""
        return self.arrays["sample"]

    @property
    def indices(self) -> NDArray[np.int64]:
        """A number for each run: its sample's index or, if those repeat, its place."""
        return np.arange(len(self)) if self.repeats_samples else self.samples

    @property
    def repeats_samples(self) -> bool:
        return len(np.unique(self.samples)) < len(self)

    @property
    def model_digest(self) -> str:
        """The SHA-256 of the recorded model, or "" if unknown."""
        return str(next(filter(None, self.arrays["model_digest"]), ""))

    @property
    def named(self) -> bool:
        """Whether `tensors` come from a model, and are not just the keys that a file held."""
        return bool(self.tensors and self.tensors[0].op_type)

    def channels(self, name: str) -> Channels:
        """One tensor's `axis`, and its `minima`, `maxima`, `means` and `variances` along it.

        Args:
            name: The tensor's name or key.
        """
        return self.channels_at(find_tensor(self.tensors, name))

    def channels_at(self, column: int) -> Channels:
        per_channel: Any = self.statistics.get("per_channel")
        if not per_channel:
            raise CalispanError(
                "These runs have no per-channel figures. Only a whole recording has them: record "
                "with per_channel=True, or with --per-channel and a .zarr output."
            )
        found: Channels = per_channel.of(column)
        return found

    def select(
        self,
        name: Names = None,
        *,
        pattern: Names = None,
        op_type: Names = None,
        runs: Indices | slice | None = None,
    ) -> "Runs":
        """The tensors that meet every condition, in some or all of the runs.

        Args:
            name: One or more names or keys.
            pattern: One or more shell wildcards, such as "*conv*".
            op_type: One or more operators, in any letter case.
            runs: A slice of places, or sample indices such as [3, 17] or "40-45".
        """
        chosen = self
        if isinstance(runs, slice):
            chosen = take_rows(self, runs)
        elif runs is not None:
            chosen = take_rows(self, listed_rows(self.samples, runs, "with a slice"))
        if len(self) and not len(chosen):
            raise CalispanError(f"No run is among {runs}. The samples are {listing(self.samples)}.")
        columns = choose_tensors(self.tensors, name, pattern, op_type)
        if len(columns) == len(self.tensors):
            return chosen
        return take_columns(chosen, columns, [self.tensors[column] for column in columns])

    def to_xarray(self) -> "xarray.Dataset":
        """The tables, labelled by run and tensor. Those of a run store stay lazy."""
        statistics = list(self.statistics.values())
        if self.open_lazily:
            stored = self.open_lazily()
            statistics = [x.from_variables(stored) if x.tables else x for x in statistics]
        return labelled(self.tensors, self.indices, self.origins, statistics)

    def rows(self) -> list[dict[str, Any]]:
        """Each tensor's extremes over all runs."""
        lowest = np.fmin.reduce(self.minima, initial=np.nan)
        highest = np.fmax.reduce(self.maxima, initial=np.nan)
        return [
            {**tensor.row(), "min": number(low), "max": number(high), "observed": int(count)}
            for tensor, low, high, count in zip(
                self.tensors, lowest, highest, self.observed.sum(axis=0), strict=True
            )
        ]

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"<Runs: {plural(len(self), 'run')} of {plural(len(self.tensors), 'tensor')}>"

    def __str__(self) -> str:
        return f"{repr(self)[1:-1]}\n{text_table(self.rows())}"

    def _repr_html_(self) -> str:
        # Without the extremes, so that showing a large store does not load it.
        return html_table(repr(self)[1:-1], [tensor.row() for tensor in self.tensors])


def origins_of(
    samples: Sequence[int] | NDArray[np.int64], dataset: str, model_digest: str
) -> dict[str, NDArray[Any]]:
    origins: dict[str, NDArray[Any]] = {"sample": np.array(samples, np.int64)}
    for name, text in {"dataset": dataset, "file": "", "model_digest": model_digest}.items():
        origins[name] = np.empty(len(samples), object)
        origins[name].fill(text)  # One shared string; np.full would copy it for every run.
    return origins


def listed_rows(samples: NDArray[np.int64], listed: Indices, instead: str) -> NDArray[np.bool_]:
    """The runs of these samples. `instead` says how to choose runs by their place."""
    found = among(samples, listed, int(samples.max(initial=-1)) + 1, "this result")
    indices, counts = np.unique(samples[found], return_counts=True)
    if (counts > 1).any():
        sample = indices[counts.argmax()]
        raise CalispanError(
            f"These runs were merged, and those at {listing(np.flatnonzero(samples == sample))} "
            f"are all of a sample {sample}. Choose runs by their place, {instead}."
        )
    return found


def take_rows(runs: Runs, rows: Any) -> Runs:
    """These runs, in memory. A total over all runs is kept only if every run is."""
    whole = np.array_equal(np.sort(np.arange(len(runs))[rows]), np.arange(len(runs)))
    statistics = {}
    for name, statistic in runs.statistics.items():
        if part := statistic.of_runs(rows) or (statistic if whole else None):
            statistics[name] = part
    origins = {name: values[rows] for name, values in runs.origins.items()}
    return Runs(runs.tensors, origins, statistics, recordings=runs.recordings)


def in_memory(runs: Runs) -> Runs:
    """With every table loaded, so that damage is found now and the store may be replaced."""
    return take_rows(runs, slice(None)) if runs.open_lazily else runs


def take_columns(runs: Runs, columns: Sequence[int], tensors: Sequence[Tensor]) -> Runs:
    """These columns, as these tensors. Column -1 is one that was never observed."""
    statistics = {name: each.of_tensors(columns) for name, each in runs.statistics.items()}
    return Runs(tuple(tensors), dict(runs.origins), statistics, recordings=runs.recordings)


def concatenate(parts: Sequence[Runs]) -> Runs:
    """Join runs that have the same tensors. A statistic is kept only if every part has it."""
    if len(parts) == 1:
        return parts[0]
    origins = {name: np.concatenate([part.origins[name] for part in parts]) for name in ORIGINS}
    statistics = {
        name: first.merged([part.statistics[name] for part in parts])
        for name, first in parts[0].statistics.items()
        if all(name in part.statistics for part in parts)
    }
    recordings = tuple(each for part in parts for each in part.recordings)
    return Runs(parts[0].tensors, origins, statistics, recordings=recordings)
