"""The inner loops of rounding. Weights are inputs by outputs, so that a lane is an output."""

from functools import partial
from typing import Any

import numpy as np

from calispan.tasks.support.compiling import compiled

_in_lanes = partial(compiled, fastmath={"nnan", "ninf", "nsz"}, error_model="numpy")


@_in_lanes
def try_grids(
    weights: Any, importance: Any, scales: Any, zeros: Any, low: float, high: float, best: Any
) -> None:
    """For one block, and candidates by outputs. `best` gets the scales and the zero points.

    Each candidate's scale is fitted again to the steps that it gives, by least squares.
    """
    count = weights.shape[1]
    inverse, least, most = np.empty((3, count), np.float32)
    product, power, highest = np.zeros((3, count), np.float32)
    for candidate in range(len(scales)):
        for i in range(count):
            inverse[i], product[i], power[i] = 1 / scales[candidate, i], 0, 0
            least[i], most[i] = low - zeros[candidate, i], high - zeros[candidate, i]
        for column in range(len(weights)):
            share, values = importance[column], weights[column]
            for i in range(count):
                step = min(max(np.rint(values[i] * inverse[i]), least[i]), most[i])
                product[i] += share * step * values[i]
                power[i] += share * step * step
        for i in range(count):
            if product[i] * product[i] > highest[i] * power[i]:
                highest[i] = product[i] * product[i] / power[i]
                best[0, i], best[1, i] = product[i] / power[i], zeros[candidate, i]


@_in_lanes
def round_columns(
    wanted: Any,
    targets: Any,
    feedback: Any,
    blocks: Any,
    grids: Any,
    low: float,
    high: float,
    steps: Any,
    errors: Any,
) -> None:
    """From the last column to the first. Each moves the `targets` of those before it."""
    first, last = np.float32(low), np.float32(high)
    for column in range(len(wanted) - 1, -1, -1):
        scales, zeros = grids[0, blocks[column]], grids[1, blocks[column]]
        target, error = targets[column], errors[column]
        for i in range(len(target)):
            step = min(max(np.rint(target[i] / scales[i]) + zeros[i], first), last)
            steps[column, i] = step
            error[i] = wanted[column, i] - (step - zeros[i]) * scales[i]
        for other in range(column):
            share, target = feedback[column, other], targets[other]
            for i in range(len(target)):
                target[i] += share * error[i]
