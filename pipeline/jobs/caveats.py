"""Tell the user, once per job, what a recording left out."""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.errors import log, plural, warn
from calispan.tasks.core.model import Model
from calispan.tasks.core.runs import Runs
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
    _warn_once(runs, ~(runs.observed | nonfinite | masked), "No values", "")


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
