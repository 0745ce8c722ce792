"""Tell the user, once per job, what a recording left out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.models.model import Model
from calispan.tasks.models.roles import has_cache
from calispan.tasks.models.subgraphs import subgraph_names, unentered, unentered_subgraphs
from calispan.tasks.support.errors import log, plural, warn

_CONSEQUENCES = {
    "NaN or infinity": " NaN is ignored; infinities count.",
    "-FLT_MAX": " It is taken as a mask and ignored.",
    "No values": "",
}


def warn_about_model(dataset: Dataset, model: Model | None) -> None:
    skipped = model.skipped if model else sum(s.dtype.kind != "f" for s in dataset.inputs)
    if skipped:
        log.info(f"Skipping {plural(skipped, 'non-float tensor')}.")
    if model and model.caveat:
        warn(f"{model.label}: {model.caveat}")


class Caveats:
    """What deserves a warning in runs, gathered a block at a time."""

    def __init__(self, blocks: Iterable[Runs]) -> None:
        self._kinds = {what: _Kind() for what in _CONSEQUENCES}
        self._ever: Any = False
        for runs in blocks:
            nonfinite, masked, observed = (
                runs.nonfinite > 0,
                runs.arrays["masked"] > 0,
                runs.observed,
            )
            held = observed | nonfinite | masked
            empty = ~(held | unentered(runs.tensors, held) | has_cache(runs.tensors))
            for kind, cells in zip(self._kinds.values(), (nonfinite, masked, empty), strict=True):
                kind.add(runs, cells, observed)
            self._tensors = runs.tensors
            self._ever = observed.any(axis=0) | self._ever

    def warn_about_values(self) -> None:
        for what, kind in self._kinds.items():
            if kind.first:
                tensors, samples = plural(len(kind.columns), "tensor"), plural(kind.runs, "sample")
                emptied = " Where nothing is left, the tensor is unobserved in that run."
                words = (
                    f"{what} in {kind.first} ({tensors} and {samples} in all).{_CONSEQUENCES[what]}"
                )
                warn(words + emptied * kind.leaves_nothing)

    def warn_about_subgraphs(self, model: Model | None, consequence: str) -> None:
        """Whoever chose a signature knows that the others are left out."""
        if not model or not model.subgraphs:
            return
        missed = unentered_subgraphs(self._tensors, self._ever)
        others = {each.number for each in model.subgraphs if model.entry not in each.entries}
        if missed := missed - others if model.signature else missed:
            advice = " Each signature needs data of its own." if missed & others else ""
            names = subgraph_names(missed, model)
            warn(f"{model.label}: no sample entered {names}. {consequence}{advice}")


@dataclass
class _Kind:
    first: str = ""
    runs: int = 0
    columns: set[int] = field(default_factory=set)
    leaves_nothing: bool = False

    def add(self, runs: Runs, cells: NDArray[np.bool_], observed: NDArray[np.bool_]) -> None:
        if cells.any():
            row, column = np.unravel_index(cells.argmax(), cells.shape)
            self.first = (
                self.first or f"{runs.tensors[column]}, first at sample {runs.samples[row]}"
            )
            self.runs += int(cells.any(axis=1).sum())
            self.columns.update(np.flatnonzero(cells.any(axis=0)).tolist())
            self.leaves_nothing |= not observed[cells].all()
