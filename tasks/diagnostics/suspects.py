"""The samples that could cost the others their accuracy. Only quantizing can tell if they do."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.outliers import FAINT, find_outliers
from calispan.tasks.diagnostics.signals import find_signals
from calispan.tasks.graph import Graph

# No dark photograph is this faint. Such a group may be the right one, and all others wrong.
_FAINT_FACTOR, _FAINT_SHARE = 1 / 64, 0.05
_LEAST_INPUT_BITS = 0.5
_MANY, _VARIED, _GAP = 0.2, 4, 2


class Suspects(NamedTuple):
    """Samples, by their index in the dataset."""

    runs: Runs
    """Of all samples."""
    wide: NDArray[np.int64]
    """Those that stretch the ranges."""
    input_bits: float
    """The most that they cost an input."""
    faint: NDArray[np.int64]
    """A group that is far narrower than the rest."""
    nonfinite: NDArray[np.int64]
    """A minority that holds NaN or infinity."""


def find_suspects(runs: Runs, graph: Graph) -> Suspects:
    signals = find_signals(runs, graph)
    outliers = find_outliers(runs, signals)
    wide = [row["sample"] for row in outliers.rows if row["problem"] != FAINT]
    inputs = np.array([tensor.key.kind == "input" for tensor in runs.tensors])
    least = max(2, _FAINT_SHARE * len(runs))
    groups = (x for x in outliers.groups if x.factor <= _FAINT_FACTOR and len(x.places) >= least)
    # Inside a model, an infinity is often a mask or the logarithm of zero.
    at_inputs = (runs.nonfinite[:, inputs] > 0).any(axis=1)
    input_bits = float(outliers.gains[inputs].max(initial=0))
    # What only grows inside the model is the model's own doing, and repair's to deal with.
    natural = outliers.natural or (inputs.any() and input_bits < _LEAST_INPUT_BITS)
    natural = natural or _grade_into_the_rest(runs, inputs, np.isin(runs.samples, wide))
    return Suspects(
        runs,
        np.sort(np.array([] if natural else wide, np.int64)),
        input_bits,
        np.sort(runs.samples[[place for group in groups for place in group.places]]),
        runs.samples[at_inputs & (at_inputs.mean() < 0.5)],
    )


def _grade_into_the_rest(runs: Runs, inputs: NDArray[np.bool_], wide: NDArray[np.bool_]) -> bool:
    """As speech does into silence. A wrong scale would leave a gap between the two, at an input."""
    if wide.mean() < _MANY or wide.all() or not inputs.any():
        return False
    sizes = np.nan_to_num(np.fmax(-runs.minima[:, inputs], runs.maxima[:, inputs]))
    low, high = np.quantile(sizes[~wide], [0.05, 0.95], axis=0)
    if (np.quantile(sizes[wide], 0.05, axis=0) > _GAP * high).any():
        return False
    return bool((high > _VARIED * low)[np.median(sizes[wide], axis=0) > high].any())
