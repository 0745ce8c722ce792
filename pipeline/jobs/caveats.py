"""Tell the user, once per job, what a recording left out."""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import log, plural, warn
from calispan.tasks.core.model import Model
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.subgraphs import subgraph_names, unentered, unentered_subgraphs
from calispan.tasks.datasets.dataset import Dataset


def warn_about_model(dataset: Dataset, model: Model | None) -> None:
    skipped = model.skipped if model else sum(s.dtype.kind != "f" for s in dataset.inputs)
    if skipped:
        log.info(f"Skipping {plural(skipped, 'non-float tensor')}.")
    if model and model.caveat:
        warn(f"{model.label}: {model.caveat}")


def warn_about_values(runs: Runs) -> None:
    nonfinite, masked = runs.nonfinite > 0, runs.arrays["masked"] > 0
    _warn_once(runs, nonfinite, "NaN or infinity", "NaN is ignored; infinities count.")
    _warn_once(runs, masked, "-FLT_MAX", "It is taken as a mask and ignored.")
    held = runs.observed | nonfinite | masked
    _warn_once(runs, ~(held | unentered(runs.tensors, held)), "No values", "")


def warn_about_subgraphs(runs: Runs, model: Model | None, consequence: str) -> None:
    """Whoever chose a signature knows that the others are left out."""
    if not model or not model.subgraphs:
        return
    missed = unentered_subgraphs(runs.tensors, runs.observed)
    others = {each.number for each in model.subgraphs if model.entry not in each.entries}
    if missed := missed - others if model.signature else missed:
        advice = " Each signature needs data of its own." if missed & others else ""
        names = subgraph_names(missed, model)
        warn(f"{model.label}: no sample entered {names}. {consequence}{advice}")


def _warn_once(runs: Runs, cells: NDArray[np.bool_], what: str, consequence: str) -> None:
    if not cells.any():
        return
    row, column = divmod(int(cells.argmax()), len(runs.tensors))
    samples, tensors = (int(cells.any(axis=axis).sum()) for axis in (1, 0))
    if np.isnan(runs.minima[cells]).any():
        consequence += " Where nothing is left, the tensor is unobserved in that run."
    extent = f"{plural(tensors, 'tensor')} and {plural(samples, 'sample')} in all"
    warn(
        f"{what} in {runs.tensors[column]}, first at sample {runs.samples[row]} "
        f"({extent}). {consequence.strip()}"
    )
