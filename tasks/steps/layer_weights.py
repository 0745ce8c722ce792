"""Round one layer's weights, by the rules that the steps have chosen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph.layers import as_matrix, as_stored
from calispan.tasks.schemes.format import Format, Granularity, QuantizedWeight, storable
from calispan.tasks.statistics.gram import Moments
from calispan.tasks.steps.rescaling import Rescaling, Vector
from calispan.tasks.support.blas import one_thread

Steps = NDArray[np.float32]
"""Weights in units of their scale: groups by outputs by inputs."""
Limits = tuple[int, int]
_MOST_VALUES_AT_ONCE = 2**22


class WeightRules(NamedTuple):
    scaling: Callable[[Steps, Vector, Limits], NDArray[np.float32]] | None = None
    """Given its inputs' variances, the share of its full scale that each output gets."""
    rounding: Callable[[Vector, Limits], Callable[[Steps], Steps]] | None = None
    """Given a block of inputs' covariances, how its weights are rounded, if not to the nearest."""
    corrects_bias: bool = False


def round_layer(
    stored: NDArray[Any], moments: Moments, rescaling: Rescaling, rules: WeightRules, to: Format
) -> tuple[QuantizedWeight, Vector]:
    """Also gives what to add to the bias. `stored` and `moments` are from before the rescaling."""
    matrix = as_matrix(stored, rescaling.axes)
    inputs = _Inputs(moments, rescaling, *matrix.shape[1:])
    weights = np.array(rescaling.matrix(matrix), np.float32, order="C").reshape(len(matrix), -1)
    by_channel = to.granularity is Granularity.CHANNEL
    scales, zero = to.weight_scales(weights, 0 if by_channel else None)
    scales, limits = storable(scales, "float32"), (to.limits[0] - zero, to.limits[1] - zero)
    weights /= scales.reshape(-1, 1)
    exact = weights.reshape(len(inputs.means), -1, weights.shape[1])
    integers, correction = np.empty(exact.shape, to.dtype), np.zeros(exact.shape[:2])
    with one_thread():
        if rules.scaling:
            shares = rules.scaling(exact, inputs.variances(), limits)
            exact /= shares[..., np.newaxis]
            scales = scales * shares.ravel()
        for block, columns in enumerate(inputs.blocks):
            rounded = rules.rounding and rules.rounding(inputs.covariances(block), limits)
            mean = inputs.means[:, block, : columns.stop - columns.start, np.newaxis]
            step = max(1, _MOST_VALUES_AT_ONCE // mean.size)
            for start in range(0, exact.shape[1], step):
                own = exact[:, (rows := slice(start, start + step)), columns]
                found = rounded(own) if rounded else np.rint(own).clip(*limits)
                integers[:, rows, columns] = found + zero
                correction[:, rows] += ((own - found) @ mean)[..., 0]
    laid_out, axis = (
        as_stored(integers, stored, rescaling.axes),
        rescaling.axes[0] if by_channel else None,
    )
    return QuantizedWeight(laid_out, scales, zero, to, axis), correction.ravel() * scales


class _Inputs:
    """The moments of what a layer reads once it is rescaled, in blocks of its patch's entries."""

    def __init__(self, moments: Moments, rescaling: Rescaling, channels: int, taps: int) -> None:
        (groups, blocks, width), entries = (means := moments.means).shape, channels * taps

        def by_entry(values: Vector | None, default: float) -> Vector:
            spread = np.full((groups, blocks * width), default, float)
            if values is not None:
                spread[:, :entries] = values.repeat(taps).reshape(groups, entries)
            return spread.reshape(groups, blocks, width)

        self._moments, self._rescaling, self._factors = (
            moments,
            rescaling,
            by_entry(rescaling.inputs, 1),
        )
        self.means = (rescaling.rotated(means) - by_entry(rescaling.shift, 0)) / self._factors
        self.blocks = [slice(x, min(entries, x + width)) for x in range(0, entries, width)]

    def covariances(self, block: int) -> Vector:
        count, rescaling = self.blocks[block].stop - self.blocks[block].start, self._rescaling
        found = self._moments.covariances(block)[:, :count, :count]
        if rescaling.rotation:
            found = rescaling.rotated(rescaling.rotated(found).swapaxes(1, 2))
        if rescaling.inputs is not None:
            factors = self._factors[:, block, :count]
            found /= factors[:, :, np.newaxis] * factors[:, np.newaxis]
        return found

    def variances(self) -> Vector:
        blocks = map(self.covariances, range(len(self.blocks)))
        return np.concatenate([np.einsum("gii->gi", each) for each in blocks], axis=1)
