"""Runs: the table of per-sample extremes that every result format encodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import CalispanError, listing, plural
from calispan.tasks.core.selection import Indices, Names, among, choose_tensors
from calispan.tasks.core.tensors import Tensor
from calispan.tasks.core.text_table import html_table, number, text_table
from calispan.tasks.statistics.histograms import Histograms

if TYPE_CHECKING:
    import xarray

# One cell per run and tensor. A count of -1 means that the format did not keep it.
EXTREMES = ("min", "max")
COUNTS = ("nonfinite", "masked")
TABLES = EXTREMES + COUNTS
# One value per run.
ORIGINS = ("sample", "dataset", "file", "model_digest")


@dataclass(frozen=True, eq=False, repr=False)
class Runs:
    """A (min, max) for each run and tensor, in dataset order. A run is one sample."""

    tensors: tuple[Tensor, ...]
    arrays: Mapping[str, NDArray[Any]]
    histograms: Histograms | None = None
    """Each tensor's values over all of these runs, if they were counted."""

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
        """What `exclude` calls each run: its sample's index or, if those repeat, its place."""
        repeated = len(np.unique(self.samples)) < len(self)
        return np.arange(len(self)) if repeated else self.samples

    @property
    def model_digest(self) -> str:
        """The SHA-256 of the recorded model, or "" if unknown."""
        return str(next(filter(None, self.arrays["model_digest"]), ""))

    @property
    def named(self) -> bool:
        """Whether `tensors` come from a model, and are not just the keys that a file held."""
        return bool(self.tensors and self.tensors[0].op_type)

    def select(
        self,
        name: Names = None,
        *,
        pattern: Names = None,
        op_type: Names = None,
        runs: Indices | slice | None = None,
    ) -> "Runs":
        """The tensors that meet every condition, in the runs of these samples.

        A name may also be a key. `pattern` is a shell wildcard. `runs` is a slice of places, or
        sample indices such as [3, 17] or "40-45".
        """
        chosen = self
        if isinstance(runs, slice):
            chosen = take_rows(self, runs)
        elif runs is not None:
            chosen = take_rows(self, listed_rows(self, runs))
        if len(self) and not len(chosen):
            raise CalispanError(f"No run is among {runs}. The samples are {listing(self.indices)}.")
        columns = choose_tensors(self.tensors, name, pattern, op_type)
        if len(columns) == len(self.tensors):
            return chosen
        return take_columns(chosen, columns, [self.tensors[column] for column in columns])

    def to_xarray(self) -> "xarray.Dataset":
        """The tables, labelled by run and tensor. Those of a run store stay lazy."""
        from calispan.tasks.core.labelled import runs_to_xarray

        return runs_to_xarray(self)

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


def blank_runs(
    tensors: Sequence[Tensor],
    samples: Sequence[int] | NDArray[np.int64],
    dataset: str = "",
    model_digest: str = "",
) -> Runs:
    """Runs with nothing observed yet, for their maker to fill in."""
    shape = (len(samples), len(tensors))
    arrays: dict[str, NDArray[Any]] = {"sample": np.array(samples, np.int64)}
    arrays |= {name: np.full(shape, np.nan, np.float32) for name in EXTREMES}
    arrays |= {name: np.zeros(shape, np.int32) for name in COUNTS}
    for name, text in {"dataset": dataset, "file": "", "model_digest": model_digest}.items():
        arrays[name] = np.empty(len(samples), object)
        arrays[name].fill(text)  # One shared string; np.full would copy it for every run.
    return Runs(tuple(tensors), arrays)


def bare_runs(tensors: Sequence[Tensor], count: int, path: str, model_digest: str = "") -> Runs:
    """Blank runs for ONE's formats, which keep neither counts nor origins."""
    runs = blank_runs(tensors, np.arange(count), path, model_digest)
    unknown = np.broadcast_to(np.int32(-1), runs.minima.shape)
    return replace(runs, arrays={**runs.arrays, **dict.fromkeys(COUNTS, unknown)})


def put_rows(target: Runs, start: int, part: Runs) -> None:
    for name, values in part.arrays.items():
        # Counts are nearly always zero, and pages that are never written take no memory.
        if name not in COUNTS or values.any():
            target.arrays[name][start : start + len(part)] = values


def listed_rows(runs: Runs, listed: Indices) -> NDArray[np.bool_]:
    indices = runs.indices
    return among(indices, listed, int(indices.max(initial=-1)) + 1, "this result")


def take_rows(runs: Runs, rows: Any) -> Runs:
    """Some of the runs. Histograms are sums over all of them, so a part has none."""
    arrays = {name: values[rows] for name, values in runs.arrays.items()}
    whole = np.array_equal(np.sort(np.arange(len(runs))[rows]), np.arange(len(runs)))
    return Runs(runs.tensors, arrays, runs.histograms if whole else None)


def take_columns(runs: Runs, columns: Sequence[int], tensors: Sequence[Tensor]) -> Runs:
    """These columns, as these tensors. Column -1 is one that was never observed."""
    absent = np.less(columns, 0)
    arrays = dict(runs.arrays)
    for name in TABLES:
        table = np.empty((len(runs), len(columns)), arrays[name].dtype)
        if runs.tensors:
            np.take(arrays[name], columns, axis=1, out=table, mode="wrap")
        table[:, absent] = np.nan if name in EXTREMES else -1
        arrays[name] = table
    return Runs(tuple(tensors), arrays, runs.histograms and runs.histograms.take(columns))


def concatenate(parts: Sequence[Runs]) -> Runs:
    """Join runs that have the same tensors. Histograms are kept only if every part has them."""
    if len(parts) == 1:
        return parts[0]
    whole = blank_runs(parts[0].tensors, np.concatenate([part.samples for part in parts]))
    start = 0
    for part in parts:
        put_rows(whole, start, part)
        start += len(part)
    counted = [part.histograms for part in parts if part.histograms]
    if len(counted) < len(parts):
        return whole
    return replace(whole, histograms=sum(counted, Histograms.empty()))


def envelope(runs: Runs) -> Runs:
    """One column per operator, spanning all of its outputs, as ONE's formats hold it."""
    entries = [tensor.key.entry for tensor in runs.tensors]
    firsts = [i for i, entry in enumerate(entries) if i == 0 or entry != entries[i - 1]]
    arrays = dict(runs.arrays)
    if len(firsts) < len(entries):
        for name, combine in zip(TABLES, (np.fmin, np.fmax, np.maximum, np.maximum), strict=True):
            arrays[name] = combine.reduceat(arrays[name], firsts, axis=1)
    return Runs(tuple(Tensor(entries[i]) for i in firsts), arrays)
