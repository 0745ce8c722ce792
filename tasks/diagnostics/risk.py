"""Which tensors will quantize badly: the bits that rare extremes cost each one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.runs import Runs
from calispan.tasks.diagnostics.sample_names import datasets_of, origin
from calispan.tasks.diagnostics.spans import Floats, Spans, bits, column_blocks, spans_of
from calispan.tasks.methods import MinMax, ValuePercentile
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.models.roles import CACHE, has_cache
from calispan.tasks.models.subgraphs import unentered
from calispan.tasks.support.text_table import Row, number

COMMON_SHARE = 0.99
# Even a healthy tensor has a tail of values, so those have to cost more to be a risk.
RISKY_SAMPLE_BITS, RISKY_VALUE_BITS = 1, 2
WEIGHTS, UNREACHED = "weights", "unreached"


@dataclass(frozen=True, eq=False)
class Risk:
    """One entry per tensor, in the model's order."""

    whole: Ranges
    widths: Spans
    """The reach of the median run and of 99% of runs, both without the outliers; and of all."""
    sample_bits: Floats
    value_bits: Floats
    flags: list[str]
    culprits: list[Row | None]
    """The first run with a non-finite value, or else the one that reaches farthest."""
    nonfinite_runs: NDArray[np.bool_]
    """Those with such a value in a tensor that is flagged for it."""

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
        culprits = [culprit or {} for culprit in self.culprits]
        return [
            {
                **self.whole.tensors[column].row(),
                "min": number(self.whole.minima[column]),
                "max": number(self.whole.maxima[column]),
                "bits_lost": number(lost[column]),
                "to_samples": number(self.sample_bits[column]),
                "to_values": number(self.value_bits[column]),
                "worst_sample": culprits[column].get("sample"),
                "worst_dataset": culprits[column].get("dataset", ""),
                "worst_file": culprits[column].get("file", ""),
                "flag": self.flags[column] or ("at risk" if risky[column] else ""),
            }
            for column in self.ranking
        ]


def assess_risk(runs: Runs, signals: NDArray[np.bool_], outliers: NDArray[np.bool_]) -> Risk:
    count = len(runs.tensors)
    widths = Spans(np.empty((3, count)), np.empty((3, count)))
    nonfinite, masks = np.zeros(count, bool), np.zeros(count, bool)
    rows, nonfinite_runs = np.zeros(count, int), np.zeros(len(runs), bool)
    for columns in column_blocks(runs):
        spans = spans_of(runs, columns)
        finite = spans.finite().active()
        usual = finite.of(~outliers | outliers.all()).quantiles([0.5, COMMON_SHARE])
        widths.below[:2, columns], widths.above[:2, columns] = usual
        widths.below[2, columns], widths.above[2, columns] = finite.extremes()
        # An attention mask of minus infinity shows in most runs, and only at the lower end.
        sinks = np.isinf(spans.below)
        masks[columns] = (sinks.mean(axis=1) > 0.5) & ~np.isinf(spans.above).any(axis=1)
        bad = sinks | np.isinf(spans.above) | (runs.nonfinite[:, columns].T > 0)
        bad &= (signals[columns] & ~masks[columns])[:, None]
        nonfinite[columns] = bad.any(axis=1)
        nonfinite_runs |= bad.any(axis=0)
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
    cases = {
        WEIGHTS: ~signals,
        "non-finite": nonfinite,
        "mask": masks | (runs.arrays["masked"] > 0).any(axis=0),
        CACHE: np.isnan(whole.minima) & has_cache(runs.tensors),
        UNREACHED: unentered(runs.tensors, ~np.isnan(whole.minima)),
        "dead": single & (whole.maxima == 0),
        "constant": single,
    }
    flags = np.select(list(cases.values()), list(cases), np.array(whole.flags))
    blameless = (single | np.isnan(whole.minima) | ~signals) & ~nonfinite
    unless_merged = {} if datasets_of(runs)[1:] else {"dataset": ""}
    culprits = [
        None if skip else {**origin(runs, row), "place": int(row), **unless_merged}
        for row, skip in zip(rows, blameless, strict=True)
    ]
    sample_bits, value_bits = np.where(signals, [bits(full, common), value_bits], np.nan)
    return Risk(whole, widths, sample_bits, value_bits, flags.tolist(), culprits, nonfinite_runs)
