"""The task that measures, for one block, what rounding each of its matrices does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from calispan.tasks.core.divergence import token_sums
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.formats.activations import Tensors
from calispan.tasks.inference.workbench import Workbench
from calispan.tasks.work.blocks import FLOAT, Boundaries, Runnable

_MOST_ERROR = 100


class Survey(NamedTuple):
    whole: Runnable
    matrices: Sequence[Sequence[str]]
    """The constants that hold each."""
    signals: Sequence[str]
    logits: str
    """Those of a language model, if this block gives them."""
    mask: str
    probes: Sequence[str]
    """The streams in which one earlier block was rounded."""
    new_probe: str
    """The one that starts here, if any."""


def survey_chunk(
    survey: Survey, ends: Boundaries, bench: Workbench, rows: range, _: object
) -> Arrays:
    """The error at the block's end: by matrix, for all together, and for each earlier probe."""
    whole, chunk = survey.whole, rows.start
    given = ends.load(FLOAT, chunk)
    ends.save(FLOAT, chunk, wanted := whole.run(bench, given))

    def error(found: Sequence[Tensors], stream: str = "") -> float:
        if stream:
            ends.save(stream, chunk, found)
        return sum(_error(survey, *pair) for pair in zip(wanted, found, strict=True))

    together = survey.new_probe and whole.run(bench, given, whole.stand_ins)
    return {
        "matrices": np.array([error(whole.run(bench, given, own)) for own in survey.matrices]),
        "together": np.array(error(together, survey.new_probe) if together else 0.0),
        "probes": np.array(
            [error(whole.run(bench, ends.load(x, chunk)), x) for x in survey.probes]
        ),
    }


def _error(survey: Survey, wanted: Tensors, found: Tensors) -> float:
    mask = wanted.get(survey.mask)
    if survey.logits:
        sums = token_sums(wanted[survey.logits], found[survey.logits], None, mask)
        return min(sums.divergence / max(1, sums.tokens), _MOST_ERROR)
    floats = [name for name in survey.signals if wanted[name].dtype.kind == "f"]
    return sum(_relative(name, wanted, found, survey.mask) for name in floats) / max(1, len(floats))


def _relative(name: str, wanted: Tensors, found: Mapping[str, np.ndarray], mask: str) -> float:
    """Each token's noise counts against its own power, as the next norm will have it."""
    exact, own = (np.atleast_1d(x[name]).astype(np.float32, copy=False) for x in (wanted, found))
    if exact.shape != own.shape or not exact.size:
        return float(exact.shape != own.shape)
    with np.errstate(all="ignore"):
        powers = np.square(exact).sum(axis=-1).ravel()
        shares = np.square(exact - own).sum(axis=-1).ravel() / (powers + np.median(powers) / 100)
    real = wanted[mask].ravel() != 0 if mask and wanted[mask].size == len(shares) else ...
    return float(np.nan_to_num(shares[real]).clip(0, _MOST_ERROR).sum() / max(1, len(shares[real])))
