"""Find the values at the top of a list that stand well apart from the rest, however many they are.

Each possible cut is tested against the values below it. Their tail is taken to fade exponentially,
which is slower than most natural ones do. The cut holds if that tail explains next to none of the
values above it, and few values lie near the cut. Values are in bits: 1 is twice as wide.
"""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.diagnostics.spans import Floats

FEWEST_RUNS = 8
# Between the two medians. A smaller step counts only across a gap that takes up most of it.
_LEAST_STEP, _LEAST_CLEAN_STEP, _CLEAN_SHARE = 1.5, 0.9, 0.7
_LEAST_GAP, _STRAGGLERS = 0.25, 0.04
_TAIL_SHARE, _LEAST_FADE = 0.1, 0.03
# How many of the minority the tail may explain: as a share, and for a lone value.
_EXPLAINED_SHARE, _EXPLAINED_ALONE = 0.05, 0.005
# Most pictures nearly fill their range, and a few dark ones make a tail that explains anything.
# Against such a bound on the far side, a step and a gap of these sizes need no test.
_PLAIN_STEP, _PLAIN_GAP, _PLAIN_SHARE, _PLAIN_FADE = 1.75, 0.4, 0.004, 0.5


def standing_apart(values: Floats, suspected: bool = False) -> NDArray[np.intp]:
    """Their places, highest first. They are at most half. NaN and infinity are passed over.

    With `suspected`, higher values have been set aside already, so a smaller step will do.
    """
    known = np.flatnonzero(np.isfinite(values))
    if len(known) < FEWEST_RUNS:
        return known[:0]
    order = known[np.argsort(-values[known], kind="stable")]
    x, total = values[order].astype(float), len(order)
    sizes = np.arange(1, total // 2 + 1)
    spared = (sizes * _STRAGGLERS).astype(int)
    nearest, edge = x[sizes - 1 - spared], sizes + spared
    gap, step = nearest - x[edge], x[sizes // 2] - x[(sizes + total) // 2]

    tail = np.maximum(
        ((total - edge) * _TAIL_SHARE).astype(int), np.minimum(8, (total - edge) // 2)
    )
    sums, root = np.append(0, np.cumsum(x)), x[edge + tail]
    fade = np.maximum((sums[edge + tail] - sums[edge]) / tail - root, _LEAST_FADE)

    # Values that go on fading above the cut are that same tail, with a gap in it by chance.
    above = (x[sizes // 4] - x[sizes // 2]) / np.log(2)
    fade = np.maximum(fade, (above * sizes + fade * tail) / (sizes + tail))
    # The fade is only an estimate. Averaging over its error turns the exponential into this.
    explained = tail * (1 + (nearest - root) / (fade * tail)) ** -tail
    allowed = np.minimum(_EXPLAINED_ALONE * sizes**3.0, _EXPLAINED_SHARE * sizes)
    clean = (suspected | (step >= _LEAST_CLEAN_STEP)) & (gap >= _CLEAN_SHARE * step)
    holds = (clean | (step >= _LEAST_STEP)) & (gap >= _LEAST_GAP)
    holds &= explained <= allowed
    if x[total // 2] - x[-1 - total // 20] <= _LEAST_GAP:
        holds |= (
            (sizes > max(1, _PLAIN_SHARE * total))
            & (fade < _PLAIN_FADE)
            & (nearest - x[total // 2] >= _PLAIN_STEP)
            & (gap >= _PLAIN_GAP)
        )
    if not holds.any():
        return order[:0]
    # The stragglers go to whichever side leaves the widest gap.
    best = int(np.argmax(np.where(holds, gap, -1)))
    near = np.arange(sizes[best] - spared[best], edge[best] + 1)
    return order[: near[np.argmax(x[near - 1] - x[near])]]
