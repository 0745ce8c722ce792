"""Bias correction and compensated rounding, for one layer.

Rounding weights moves each output's mean, and the bias can move it back. Compensated rounding also
lets the weights that are not yet rounded make up for the error of each one that is, as far as their
inputs are correlated. That is GPTQ (Frantar et al. 2022), in a form that needs no matrix inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.grid import weight_limit
from calispan.tasks.core.scales import unsigned_grid
from calispan.tasks.graph.layers import as_stored
from calispan.tasks.passes.rescaling import Rescaling, Vector
from calispan.tasks.statistics.gram import Moments
from calispan.tasks.support.blas import one_thread

_DAMPING = 0.05  # With less, the rounding fits the calibration samples, and others the worse.
_COLUMNS_AT_ONCE, _MOST_VALUES_AT_ONCE = 32, 2**22


class Rounding(NamedTuple):
    correction: Vector
    """What to add to the bias."""
    steps: NDArray[np.signedinteger[Any]]
    """The compensated weights, as a matrix. Empty, if each is left to go to its nearest step."""
    scales: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class OnGrid:
    """Float weights that a quantizer turns into these very steps.

    Each channel's largest weight is on the last step, so the quantizer finds the same scale.
    """

    axes: tuple[int, int]
    steps: NDArray[np.signedinteger[Any]]
    scales: NDArray[np.float32]

    def __call__(self, weights: NDArray[Any]) -> NDArray[Any]:
        return as_stored(self.steps * self.scales[:, np.newaxis], weights, self.axes)


def round_layer(
    matrix: NDArray[Any],
    moments: Moments,
    rescaling: Rescaling,
    bits: int,
    compensate: bool,
    unsigned: bool = False,
) -> Rounding:
    """`matrix` and `moments` are from before the rescaling. `unsigned` is ONE's uint8 scheme."""
    limits, taps = (-weight_limit(bits), weight_limit(bits)), matrix.shape[2]
    weights = np.array(rescaling.matrix(matrix), np.float32, order="C").reshape(len(matrix), -1)
    scales = np.maximum(weights.max(axis=1), -weights.min(axis=1)) / np.float32(limits[1])
    if unsigned:
        _, scales[:], zero = unsigned_grid(weights.min(), weights.max())
        limits = -zero, 255 - zero
    weights /= np.where(scales > 0, scales, 1)[:, np.newaxis]
    groups, blocks, width = moments.means.shape
    entries = weights.shape[1]

    def by_entry(channels: Vector | None, default: float) -> Vector:
        spread = np.full((groups, blocks * width), default, float)
        if channels is not None:
            spread[:, :entries] = channels.repeat(taps).reshape(groups, entries)
        return spread.reshape(groups, blocks, width)

    factors = by_entry(rescaling.inputs, 1)
    means = (rescaling.rotated(moments.means) - by_entry(rescaling.shift, 0)) / factors
    grouped = weights.reshape(groups, -1, entries)
    steps, correction = (
        np.empty(grouped.shape, np.int16 if unsigned else np.int8),
        np.zeros(grouped.shape[:2]),
    )
    with one_thread():
        for block in range(blocks):
            columns = slice(block * width, min(entries, (block + 1) * width))
            count = columns.stop - columns.start
            own, mean = factors[:, block, :count], means[:, block, :count, np.newaxis]
            rounded: Callable[[NDArray[np.float32]], NDArray[np.float32]] = np.rint
            if compensate:
                covariances = moments.covariances(block)[:, :count, :count]
                if rescaling.rotation:
                    covariances = rescaling.rotated(rescaling.rotated(covariances).swapaxes(1, 2))
                covariances /= own[:, :, np.newaxis] * own[:, np.newaxis]
                rounded = partial(_compensated, *_feedback(covariances), limits)
            step = max(1, _MOST_VALUES_AT_ONCE // (groups * count))
            for start in range(0, grouped.shape[1], step):
                rows = slice(start, start + step)
                exact = grouped[:, rows, columns]
                steps[:, rows, columns] = found = rounded(exact)
                correction[:, rows] += ((exact - found) @ mean)[..., 0]
    kept = steps.reshape(weights.shape) if compensate else np.empty(0, np.int8)
    return Rounding(correction.ravel() * scales, kept, scales)


def _feedback(covariances: Vector) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The inputs by falling variance; and how much of each earlier one's error each takes over."""
    variances = np.einsum("gii->gi", covariances)
    rising = np.argsort(variances, axis=1, kind="stable")
    groups = np.arange(len(rising))[:, np.newaxis, np.newaxis]
    ordered = covariances[groups, rising[:, :, np.newaxis], rising[:, np.newaxis]]
    damping = _DAMPING * np.abs(variances).mean(axis=1, keepdims=True)
    np.einsum("gii->gi", ordered)[...] += np.where(damping > 0, damping, 1)
    try:
        lower = np.linalg.cholesky(ordered)
    except np.linalg.LinAlgError:  # The input is constant, but for rounding.
        lower = np.broadcast_to(np.eye(ordered.shape[1]), ordered.shape)
    shares = lower / np.einsum("gii->gi", lower)[:, np.newaxis]
    return rising[:, ::-1], np.ascontiguousarray(shares[:, ::-1, ::-1].swapaxes(1, 2), np.float32)


def _compensated(
    order: NDArray[np.intp],
    feedback: NDArray[np.float32],
    limits: tuple[int, int],
    exact: NDArray[np.float32],
) -> NDArray[np.float32]:
    """`exact` is groups by outputs by inputs, in steps."""
    groups = np.arange(len(order))[:, np.newaxis]
    wanted = np.ascontiguousarray(exact.swapaxes(1, 2)[groups, order])
    slack = 0.5 if sum(limits) else 1e-3  # An unsigned grid's ends are rounded themselves.
    pinned = (wanted < limits[0] + slack) | (wanted > limits[1] - slack)
    errors = np.zeros_like(wanted)
    for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        targets = wanted[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for i in range(start, start + targets.shape[1]):
            target = (
                targets[:, i - start] + (feedback[:, i : i + 1, start:i] @ errors[:, start:i])[:, 0]
            )
            np.copyto(target, wanted[:, i], where=pinned[:, i])
            errors[:, i] = wanted[:, i] - np.rint(target).clip(*limits)
    rounded = np.empty_like(wanted)
    rounded[groups, order] = np.rint(wanted - errors)
    return rounded.swapaxes(1, 2)
