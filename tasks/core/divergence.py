"""How far a quantized language model's predictions are from the float model's."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_VALUES_AT_ONCE = 2**18
_LEAST_LOGIT = -1e30  # A model may bar a token with minus infinity.


class TokenSums(NamedTuple):
    """Over the tokens of one sample. Logarithms are natural ones."""

    tokens: float
    divergence: float
    agreeing: float
    predicted: float
    """How many tokens have a next one."""
    float_surprise: float
    surprise: float


class LanguageScores(NamedTuple):
    kl: float
    """The mean KL divergence of a token's prediction from the float model's, in nats."""
    perplexity: float | None
    float_perplexity: float | None

    @classmethod
    def of(cls, total: TokenSums) -> "LanguageScores":
        with np.errstate(over="ignore"):
            found, exact = (
                float(np.exp(x / total.predicted)) if total.predicted else None
                for x in (total.surprise, total.float_surprise)
            )
        return cls(float(total.divergence / max(1, total.tokens)), found, exact)

    def __str__(self) -> str:
        words = f"KL divergence {self.kl:.3g}"
        if self.perplexity is None:
            return words
        return f"{words}, perplexity {self.perplexity:.4g} (float: {self.float_perplexity:.4g})"


def token_sums(
    wanted: NDArray[Any],
    found: NDArray[Any],
    ids: NDArray[Any] | None = None,
    mask: NDArray[Any] | None = None,
) -> TokenSums:
    """A model may give logits for only the last tokens. Padding does not count."""
    length, size = wanted.shape[-2:]
    if found.shape != wanted.shape:
        return TokenSums(length, np.inf, 0, 0, 0, 0)
    real = np.ones(wanted.shape[:-1], bool) if mask is None else mask[..., -length:] != 0
    real, nexts = real.reshape(-1, length), np.full((wanted.size // (length * size), length), -1)
    if ids is not None:
        nexts[:, :-1] = np.where(real[:, 1:], ids.reshape(len(real), -1)[:, -length:][:, 1:], -1)
    places, sums = np.flatnonzero(real), np.zeros(len(TokenSums._fields))
    for start in range(0, len(places), step := max(1, _VALUES_AT_ONCE // size)):
        rows = places[start : start + step]
        (exact, shares), (own, _) = (_softmax(x.reshape(-1, size)[rows]) for x in (wanted, found))
        known = np.flatnonzero(nexts.flat[rows] >= 0)
        chosen = known, nexts.flat[rows][known]
        sums += np.array(
            (
                len(rows),
                np.einsum("ij,ij->i", shares, exact - own).sum(dtype=float),
                np.count_nonzero(exact.argmax(axis=1) == own.argmax(axis=1)),
                len(known),
                -exact[chosen].sum(dtype=float),
                -own[chosen].sum(dtype=float),
            )
        )
    sums[1] = np.inf if np.isnan(sums[1]) else max(0, sums[1])
    return TokenSums(*sums.tolist())


def _softmax(logits: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The logarithms of the probabilities, and those themselves."""
    with np.errstate(invalid="ignore"):
        logs = np.maximum(logits, _LEAST_LOGIT, dtype=np.float32)
        logs -= logs.max(axis=1, keepdims=True)
        shares = np.exp(logs)
        totals = shares.sum(axis=1, keepdims=True)
        return logs - np.log(totals), shares / totals
