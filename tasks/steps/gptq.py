"""Compensated rounding: the weights that are not yet rounded make up for the error of each one
that is, as far as their inputs are correlated.

That is GPTQ (Frantar et al. 2022), in a form that needs no matrix inverse.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.steps.layer_weights import Limits, Steps
from calispan.tasks.steps.protocol import Changes, Evidence, for_any_layer
from calispan.tasks.steps.rescaling import Vector
from calispan.tasks.targets.recipe import Recipe

NAME, KEEPS_FUNCTION = "rounding", False
NEEDS: tuple[str, ...] = ("gram",)
_DAMPING = 0.05  # With less, the rounding fits the calibration samples, and others the worse.
_COLUMNS_AT_ONCE = 32


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    return for_any_layer(evidence, recipe, NAME)


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    return changes.with_rules(rounding=_rounding, corrects_bias=True)


def _rounding(covariances: Vector, limits: Limits) -> Callable[[Steps], Steps]:
    return partial(_compensated, *_feedback(covariances), limits)


def _feedback(covariances: Vector) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The inputs by falling variance; and how much of each earlier one's error each takes over."""
    variances = np.einsum("gii->gi", covariances)
    rising = np.argsort(variances, axis=1, kind="stable")
    pairs = zip(covariances, rising, strict=True)
    ordered = np.array([each.take(order, 0).take(order, 1) for each, order in pairs])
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
    groups, (first, last) = np.arange(len(order))[:, np.newaxis], limits
    wanted = np.ascontiguousarray(exact.swapaxes(1, 2)[groups, order])
    # A weight on the last step could give way in only one direction, so it takes no error over.
    slack = 0.5 if first + last else 1e-3  # An unsigned grid's ends are rounded themselves.
    at_end = (wanted < first + slack) | (wanted > last - slack)
    errors = np.zeros_like(wanted)
    for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        targets = wanted[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for i in range(start, start + targets.shape[1]):
            target = (
                targets[:, i - start] + (feedback[:, i : i + 1, start:i] @ errors[:, start:i])[:, 0]
            )
            np.copyto(target, wanted[:, i], where=at_end[:, i])
            errors[:, i] = wanted[:, i] - np.minimum(np.maximum(np.rint(target), first), last)
    rounded = np.empty_like(wanted)
    rounded[groups, order] = np.rint(wanted - errors)
    return rounded.swapaxes(1, 2)
