"""Which tensors will quantize badly: the bits that rare extremes cost each one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.text_table import Row, number
from calispan.tasks.diagnostics.spans import Floats, Spans, bits, column_blocks, spans_of
from calispan.tasks.methods import MinMax, ValuePercentile
from calispan.tasks.methods.estimate import estimate

COMMON_SHARE = 0.99
# Even a healthy tensor has a tail of values, so those have to cost more to be a risk.
RISKY_SAMPLE_BITS, RISKY_VALUE_BITS = 1, 2


@dataclass(frozen=True, eq=False)
class Risk:
    """One entry per tensor, in the model's order."""

    whole: Ranges
    widths: Spans
    """The reach of the median run, of 99% of runs, and of all."""
    sample_bits: Floats
    value_bits: Floats
    flags: list[str]
    culprits: list[int | None]
    """The first sample with a non-finite value, or else the one that reaches farthest."""

    @property
    def bits_lost(self) -> Floats:
        return np.fmax(self.sample_bits, self.value_bits)

    @property
    def risky(self) -> NDArray[np.bool_]:
        return (self.sample_bits >= RISKY_SAMPLE_BITS) | (self.value_bits >= RISKY_VALUE_BITS)

    @property
    def ranking(self) -> list[int]:
        return list(np.argsort(-self.bits_lost, kind="stable").tolist())

    def rows(self) -> list[Row]:
        lost, risky = self.bits_lost, self.risky
        return [
            {
                **self.whole.tensors[column].row(),
                "min": number(self.whole.minima[column]),
                "max": number(self.whole.maxima[column]),
                "bits_lost": number(lost[column]),
                "to_samples": number(self.sample_bits[column]),
                "to_values": number(self.value_bits[column]),
                "worst_sample": self.culprits[column],
                "flag": self.flags[column] or ("at risk" if risky[column] else ""),
            }
            for column in self.ranking
        ]


def assess_risk(runs: Runs) -> Risk:
    count, indices = len(runs.tensors), runs.indices
    widths = Spans(np.empty((3, count)), np.empty((3, count)))
    nonfinite, rows = np.zeros(count, bool), np.zeros(count, int)
    for columns in column_blocks(runs):
        spans = spans_of(runs, columns)
        found = spans.finite().active().quantiles([0.5, COMMON_SHARE, 1])
        widths.below[:, columns], widths.above[:, columns] = found
        bad = np.isinf(spans.below) | np.isinf(spans.above) | (runs.nonfinite[:, columns].T > 0)
        nonfinite[columns] = bad.any(axis=1)
        farthest = np.fmax(np.fmax(*spans), 0).argmax(axis=1)
        rows[columns] = np.where(nonfinite[columns], bad.argmax(axis=1), farthest)

    _, common, full = widths.width
    value_bits = np.full(count, np.nan)
    if runs.histograms:
        core = estimate(runs, ValuePercentile())
        value_bits = bits(
            full, Spans(np.maximum(-core.minima, 0), np.maximum(core.maxima, 0)).width
        )
    whole = estimate(runs, MinMax())
    single = whole.minima == whole.maxima
    computed = np.array([not tensor.op_type.startswith("Constant") for tensor in runs.tensors])
    cases = {
        "non-finite": nonfinite,
        "mask": (runs.arrays["masked"] > 0).any(axis=0),
        "dead": single & (whole.maxima == 0) & computed,
        "constant": single,
    }
    flags = np.select(list(cases.values()), list(cases), np.array(whole.flags))
    blameless = (single | np.isnan(whole.minima)) & ~nonfinite
    culprits = [None if skip else int(indices[r]) for r, skip in zip(rows, blameless, strict=True)]
    return Risk(whole, widths, bits(full, common), value_bits, flags.tolist(), culprits)
