import numpy as np
import pytest

from calispan.tasks.schemes.scheme import WEIGHTS_7, WEIGHTS_8
from calispan.tasks.steps import gptq
from calispan.tasks.steps.layer_weights import WeightRules, round_layer
from calispan.tasks.steps.protocol import Changes
from calispan.tasks.steps.rescaling import Rescaling

COMPENSATED = gptq.apply(None, None, Changes()).weights


class Moments:
    def __init__(self, inputs):
        self.means, self._inputs = inputs.mean(axis=0)[None, None], inputs

    def covariances(self, block):
        return np.cov(self._inputs.T, bias=True)[None]


def as_in_the_paper(weights, covariances, limit):
    """With an inverse for each column, and the two details that docs/tuning.md states."""
    hessian = covariances + 0.05 * np.diag(covariances).mean() * np.eye(len(covariances))
    left, now = list(np.argsort(-np.diag(covariances))), weights.copy()
    while left:
        inverse, column = np.linalg.inv(hessian[np.ix_(left, left)]), left[0]
        at_end = abs(weights[:, column]) > limit - 1e-3
        step = np.rint(np.where(at_end, weights[:, column], now[:, column])).clip(-limit, limit)
        now[:, left] -= np.outer((now[:, column] - step) / inverse[0, 0], inverse[0])
        left.pop(0)
    return np.rint(now)


@pytest.mark.parametrize(("seed", "to", "limit"), [(0, WEIGHTS_7, 64), (1, WEIGHTS_8, 127)])
@pytest.mark.parametrize("rescaled", [False, True])
def test_it_agrees_with_the_paper(seed, to, limit, rescaled):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(300, 10)) @ random.normal(size=(10, 40)) + random.normal(size=40)
    weights, rescaling = random.normal(size=(6, 40)).astype("f4"), Rescaling((0, 1))
    given = weights, Moments(inputs)
    if rescaled:
        rescaling = Rescaling((0, 1), random.uniform(0.5, 2, 40), random.normal(size=40))
        inputs, weights = (inputs - rescaling.shift) / rescaling.inputs, weights * rescaling.inputs
    scales, covariances = (
        abs(weights).max(axis=1, keepdims=True) / limit,
        np.cov(inputs.T, bias=True),
    )
    for rules, steps in {
        WeightRules(): np.rint(weights / scales),
        COMPENSATED: as_in_the_paper((weights / scales).astype(float), covariances, limit),
    }.items():
        found, correction = round_layer(*given, rescaling, rules, to)
        np.testing.assert_array_equal(found.integers, steps)
        np.testing.assert_allclose(
            correction, (weights - steps * scales) @ inputs.mean(0), atol=1e-4
        )


def test_constant_inputs_and_rows_of_zeros_round_to_the_nearest():
    weights, moments = np.float32([[1, -0.26, 0.51], [0, 0, 0]]), Moments(np.ones((9, 3)))
    found, _ = round_layer(weights, moments, Rescaling((0, 1)), COMPENSATED, WEIGHTS_7)
    assert found.integers.tolist() == [[64, -17, 33], [0, 0, 0]]
