"""Weight clipping: give each channel the scale with the least error, even if that cuts a few off.

A weight's error counts as much as its input varies, so a large weight on a quiet input gives way.
With 7 or 8 bits, that gains real models nothing. It is here to show that a step is one module.
"""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.steps.protocol import Changes, Evidence, for_any_layer
from calispan.tasks.steps.rescaling import Vector
from calispan.tasks.targets.recipe import Recipe

NAME, KEEPS_FUNCTION = "weight clipping", False
NEEDS: tuple[str, ...] = ("gram",)
_SHARES = np.array([1, 0.97, 0.93, 0.85, 0.7, 0.5], np.float32)


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    return for_any_layer(evidence, recipe, NAME) if evidence.formats[0].symmetric else None


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    return changes.with_rules(scaling=_best_shares, corrects_bias=True)


def _best_shares(
    exact: NDArray[np.float32], variances: Vector, limits: tuple[int, int]
) -> NDArray[np.float32]:
    errors = [
        np.square(exact - np.rint(exact / share).clip(*limits) * share) @ variances[..., np.newaxis]
        for share in _SHARES
    ]
    return np.asarray(_SHARES[np.argmin(errors, axis=0)[..., 0]])
