"""The loops that sum a quantized tensor's error, in float64 and in one pass.

A value does not count where the float model has a mask, a NaN or an infinity.
"""

from functools import partial
from typing import Any

import numpy as np

from calispan.tasks.core.minmax import FLT_MAX
from calispan.tasks.support.compiling import compiled

# The score of a class that is not there is rightly near zero. Its error counts against this share
# of the power of all classes.
_ABSENT_CLASS = 0.01


@partial(compiled, fastmath={"reassoc"}, error_model="numpy")
def compared(wanted: Any, found: Any) -> tuple[float, float, float, int, float, bool]:
    """The signal, the noise, the cosine and the count; and then those of whole numbers."""
    signal = noise = product = power = 0.0
    count = equal = fractions = found_fractions = 0
    for i in range(len(wanted)):
        counts = abs(wanted[i]) < FLT_MAX
        x, y = np.float64(wanted[i] if counts else 0), np.float64(found[i] if counts else 0)
        signal, noise = signal + x * x, noise + (x - y) * (x - y)
        product, power = product + x * y, power + y * y
        count, equal = count + counts, equal + (counts & (x == y))
        fractions += x != np.rint(x)
        found_fractions += y != np.rint(y)
    cosine = product / np.sqrt(signal * power)
    cosine = np.nan if not signal else cosine if np.isfinite(cosine) else 0.0
    same = np.nan if fractions else equal / count if count else 1.0
    noise = np.inf if np.isnan(noise) else noise
    return signal, noise, cosine, count, same, not fractions and not found_fractions


@compiled
def add_to_parts(wanted: Any, found: Any, parts: Any, class_scores: Any, sums: Any) -> None:
    """Row 0 of `sums` is for the values in no part. `class_scores` is empty if there are none."""
    power, scores = 0.0, 0
    for i in range(len(class_scores)):
        if class_scores[i] and abs(wanted[i]) < FLT_MAX:
            power, scores = power + np.float64(wanted[i]) * wanted[i], scores + 1
    floor = _ABSENT_CLASS * power / max(1, scores)
    for i in range(len(wanted)):
        row, x = 1 + parts[i], np.float64(wanted[i])
        sums[row, 3] = 1
        if abs(x) < FLT_MAX:
            error = (x - found[i]) * (x - found[i])
            sums[row, 0] += x * x + (floor if scores and class_scores[i] else 0)
            sums[row, 1] += np.inf if np.isnan(error) else error
            sums[row, 2] += 1
