"""SetMetric: a measure that is no mean over samples."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.scores import Measure
from calispan.tasks.support.errors import plural

_GROUPS, _SHUFFLES, _DEVIATIONS = 8, 20, 2.3  # Luck passes once in a hundred times.


def _first_output(outputs: list[NDArray[Any]]) -> Any:
    return outputs[0]


@dataclass(frozen=True, eq=False)
class SetMetric:
    """A measure over all scored samples at once.

    Args:
        score: A function of the samples' original indices and the list of their predictions.
        predict: From one sample's outputs to its prediction, which should be small. It runs in the
            workers. By default it gives the first output.
        name: What results call it.
        lower_is_better: As for an error rate.
    """

    score: Callable[[NDArray[np.int64], list[Any]], float]
    predict: Callable[[list[NDArray[Any]]], Any] = _first_output
    name: str = "metric"
    lower_is_better: bool = False

    def measure(
        self, samples: NDArray[np.int64], exact: Sequence[Any], found: Sequence[Any], gates: bool
    ) -> Measure:
        """`found` has None where the quantized model gave nothing usable."""

        def value(predictions: Sequence[Any], rows: NDArray[np.intp], of: Any = None) -> float:
            chosen = [predictions[row] for row in (rows if of is None else of)]
            if any(each is None for each in chosen):
                return math.nan
            with warnings.catch_warnings(action="ignore"):
                return float(self.score(samples[rows], chosen))

        rows, flaw, error = np.arange(len(samples)), "", 0.0
        before, after = value(exact, rows), value(found, rows)
        if gates and len(rows) >= _GROUPS:
            # The jackknife: how the drop moves as each group of samples is left out.
            parts = (rows[rows % _GROUPS != group] for group in range(_GROUPS))
            drops = np.array([value(exact, part) - value(found, part) for part in parts])
            known = drops[np.isfinite(drops)]
            error = float(known.std() * math.sqrt(_GROUPS - 1)) if len(known) else 0.0
            random, sign = np.random.default_rng(0), -1 if self.lower_is_better else 1
            luck = [value(exact, rows, random.permutation(rows)) for _ in range(_SHUFFLES)]
            if sign * (before - np.mean(luck)) <= _DEVIATIONS * np.std(luck):
                flaw = (
                    f"the float model's {self.name} of {before:.3g} on "
                    f"{plural(len(rows), 'sample')} is no better than with its outputs shuffled"
                )
        if math.isnan(before):
            flaw = f"{self.name} has no value on {plural(len(rows), 'sample')} with these labels"
        return Measure(self.name, before, after, error, False, flaw, self.lower_is_better)
