import numpy as np
import pytest

from calispan.tasks.passes.rescaling import Rescaling
from calispan.tasks.passes.rounding import _DAMPING, round_layer


class Moments:
    def __init__(self, inputs):
        self.means, self._inputs = inputs.mean(axis=0)[None, None], inputs

    def covariances(self, block):
        return np.cov(self._inputs.T, bias=True)[None]


def gptq(weights, covariances, limit):
    """As in the paper, with an inverse for each column. Weights are in steps."""
    hessian = covariances + _DAMPING * np.diag(covariances).mean() * np.eye(len(covariances))
    left, now = list(np.argsort(-np.diag(covariances))), weights.copy()
    while left:
        inverse, column = np.linalg.inv(hessian[np.ix_(left, left)]), left[0]
        pinned = abs(weights[:, column]) > limit - 1e-3
        step = np.rint(np.where(pinned, weights[:, column], now[:, column])).clip(-limit, limit)
        now[:, left] -= np.outer((now[:, column] - step) / inverse[0, 0], inverse[0])
        left.pop(0)
    return np.rint(now)


@pytest.mark.parametrize(("seed", "bits", "limit"), [(0, 7, 64), (1, 8, 127)])
@pytest.mark.parametrize("rescaled", [False, True])
def test_it_agrees_with_the_paper(seed, bits, limit, rescaled):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(300, 10)) @ random.normal(size=(10, 40)) + random.normal(size=40)
    weights, rescaling = random.normal(size=(6, 40)).astype("f4"), Rescaling((0, 1))
    given = weights[..., None], Moments(inputs)
    if rescaled:
        rescaling = Rescaling((0, 1), random.uniform(0.5, 2, 40), random.normal(size=40))
        inputs, weights = (inputs - rescaling.shift) / rescaling.inputs, weights * rescaling.inputs
    scales = abs(weights).max(axis=1, keepdims=True) / limit
    for compensate, steps in {
        False: np.rint(weights / scales),
        True: gptq((weights / scales).astype(float), np.cov(inputs.T, bias=True), limit),
    }.items():
        found = round_layer(*given, rescaling, bits, compensate)
        np.testing.assert_array_equal(found.steps, steps if compensate else [])
        np.testing.assert_allclose(
            found.correction, (weights - steps * scales) @ inputs.mean(0), atol=1e-4
        )


def test_constant_inputs_and_rows_of_zeros_round_to_the_nearest():
    weights = np.float32([[1, -0.26, 0.51], [0, 0, 0]])
    found = round_layer(weights[..., None], Moments(np.ones((9, 3))), Rescaling((0, 1)), 7, True)
    assert found.steps.tolist() == [[64, -17, 33], [0, 0, 0]]
