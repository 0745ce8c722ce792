"""What rounding a layer needs to know about its inputs, from two Gram matrices.

With Y as the layer's input in the model as quantized so far, and D as what some tensor there lacks
of the float model's, they are YᵀY and DᵀY. The part of D that Y predicts is added to the weights
before they are rounded, so each layer undoes some of the error that reaches it.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from calispan.tasks.core.statistic import Arrays
from calispan.tasks.support.blas import one_thread

Floats = NDArray[np.float32]
_MOST_POWER = 4
"""Of a token, over its sample's median. A first token can have thousands of times that."""
# As shares of the inputs' mean power. With few tokens for each input, less would fit their noise.
_LEAST_DAMPING, _DAMPING_FOR_FEW = 0.05, 0.5


class Compensation(NamedTuple):
    order: NDArray[np.intp]
    """The inputs by rising power."""
    feedback: Floats
    """In that order, how much of each later input's error an earlier one takes over."""
    importance: Floats
    """For each input, what an error in its weights costs once the others have made up for it."""


Learnt = tuple[Compensation, Floats | None]
"""With what predicts D from Y."""


class Tokens(NamedTuple):
    """One sample's rows."""

    given: Floats
    lacking: Floats | None
    weights: Floats


def weighed(
    given: NDArray[Any], aim: tuple[NDArray[Any], NDArray[Any]] | None, mask: NDArray[Any] | None
) -> Tokens:
    """Each array has a row for each token. `aim` is a tensor in the float model and in the other.

    Padding is left out, and so is any token whose power is not finite.
    """
    arrays = [np.asarray(x, np.float32) for x in (given, *(aim or ()))]
    with np.errstate(all="ignore"):
        squares = np.array([np.einsum("ij,ij->i", x, x) for x in arrays])
    real = np.isfinite(squares).all(axis=0)
    if mask is not None and mask.size == len(given):
        real &= mask.ravel() != 0
    if not real.all():
        arrays, squares = [x[real] for x in arrays], squares[:, real]
    weights = np.ones((len(arrays[0]), 1), np.float32)
    for powers in squares[:2, :, np.newaxis] if len(weights) else ():
        most = _MOST_POWER * np.sort(powers, axis=0)[(len(powers) - 1) // 2, 0]
        weights = np.minimum(weights, np.sqrt(most / np.maximum(powers, most)) if most else 1)
    return Tokens(arrays[0], arrays[1] - arrays[2] if aim else None, weights)


def grams_of(samples: Sequence[Tokens]) -> Arrays:
    weights = np.vstack([x.weights for x in samples])
    heavy = np.flatnonzero(weights < 1)

    def stacked(arrays: Sequence[Any]) -> Floats:
        (rows := np.vstack(arrays))[heavy] *= weights[heavy]
        return rows

    given = stacked([x.given for x in samples])
    with one_thread():
        found = {"gram": given.T @ given, "tokens": np.array(len(given))}
        if samples[0].lacking is not None:
            found["cross"] = stacked([x.lacking for x in samples]).T @ given
    return found


def summed(parts: Iterable[Arrays]) -> Arrays:
    first, *others = parts
    return {name: sum((x[name] for x in others), values) for name, values in first.items()}


def solved(parts: Iterable[Arrays], fewest: int = 0) -> Learnt | None:
    """None if the inputs are all zero, or if there are under `fewest` tokens."""
    found = summed(parts)
    gram, powers = found["gram"], found["gram"].diagonal()
    if not 0 < powers.mean() < np.inf or found["tokens"] < fewest:
        return None
    order = np.argsort(powers, kind="stable")
    # It is symmetric, so this is the same matrix in the order that LAPACK works on in place.
    ordered = gram[np.ix_(order, order)].T
    damping = _LEAST_DAMPING + _DAMPING_FOR_FEW * len(gram) / max(1, int(found["tokens"]))
    np.einsum("ii->i", ordered)[...] += np.float32(damping * powers.mean())
    with one_thread():
        lower, failed = lapack.spotrf(ordered, lower=True, overwrite_a=True)
        if failed:
            return None
        predictor = None
        if "cross" in found and np.isfinite(found["cross"]).all():
            turned, _ = lapack.spotrs(lower, found["cross"].take(order, 1).T, True, True)
            predictor = turned.T.take(np.argsort(order), 1)
    pivots = lower.diagonal().copy()
    lower /= pivots
    return Compensation(order, lower, np.square(pivots)[np.argsort(order)]), predictor
