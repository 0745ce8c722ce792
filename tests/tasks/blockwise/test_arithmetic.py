"""Rounding and the choice of bits, beside plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calispan.tasks.blockwise import precision
from calispan.tasks.blockwise.grams import grams_of, solved, weighed
from calispan.tasks.blockwise.rounding import round_rows
from calispan.tasks.schemes.blocks import BlockFormat
from tests.helpers import random_samples

FORMATS = [
    BlockFormat(4, 32, True, "float16"),
    BlockFormat(4, 64, False, "bfloat16"),
    BlockFormat(8, 16, False, "float32"),
]
COLUMNS = 72
INPUTS = random_samples(4000, (COLUMNS,)) * 0.1 + random_samples(4000, (12,), 1) @ random_samples(
    12, (COLUMNS,), 2
)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_the_steps_are_those_of_the_papers_form_of_gptq(form):
    weights = random_samples(40, (COLUMNS,), 3)
    known, _ = solved([grams_of([weighed(INPUTS, None, None)])])
    found = round_rows(weights, form, known)
    scales, zeros = (x.astype(float).repeat(form.block, 1) for x in found[1:])
    lower = known.feedback * np.sqrt(known.importance[known.order])
    order, gram = known.order[::-1], (lower @ lower.T)[::-1, ::-1].astype(float)
    upper, left = np.linalg.cholesky(np.linalg.inv(gram)).T, weights[:, order].astype(float)
    wanted = np.empty_like(left)
    for i, column in enumerate(order):
        steps = np.clip(np.rint(left[:, i] / scales[:, column]) + zeros[:, column], *form.limits)
        wanted[:, column] = (steps - zeros[:, column]) * scales[:, column]
        left[:, i:] -= np.outer((left[:, i] - wanted[:, column]) / upper[i, i], upper[i, i:])
    assert np.isclose(found.floats(form, COLUMNS), wanted, 1e-4).mean() > 0.98
    nearest = round_rows(weights, form, None).floats(form, COLUMNS)
    assert np.linalg.norm(INPUTS @ (weights - wanted).T) < 0.6 * np.linalg.norm(
        INPUTS @ (weights - nearest).T
    )
    assert sum(x.nbytes for x in found[:2]) + form.packed(
        found.zeros
    ).nbytes * form.zero_points == form.size(40, COLUMNS)


@pytest.mark.parametrize("form", FORMATS, ids=str)
@given(
    seed=st.integers(0, 999),
    size=st.sampled_from([0, 0.01, 100]),
    shift=st.sampled_from([0, 5, -5]),
)
def test_no_block_is_worse_than_by_its_extremes(form, seed, size, shift):
    weights = (random_samples(5, (form.block,), seed) + shift) * np.float32(size)
    error = round_rows(weights, form, None).floats(form, form.block) - weights
    steps = np.abs(weights).max(axis=1) / (form.middle - 1)
    assert (np.square(error).mean(axis=1) <= (steps / 2) ** 2 * 0.75).all()


def test_the_predictor_undoes_a_linear_fault_and_a_huge_token_does_not_swamp_it():
    inputs, fault = random_samples(9000, (16,)), random_samples(16, (16,), 1) / 50
    exact = inputs + inputs @ fault.T
    inputs[0], exact[0] = inputs[0] * 1e4, exact[0] * 2e4
    _, predictor = solved([grams_of([weighed(inputs, (exact, inputs), None)])])
    assert np.linalg.norm(predictor - fault) < 0.15 * np.linalg.norm(fault)


def test_padding_and_dead_inputs():
    mask = np.array([[1, 1, 0]])
    assert grams_of([weighed(np.ones((3, 2)), None, mask)])["gram"].tolist() == [[2, 2], [2, 2]]
    assert solved([grams_of([weighed(np.zeros((3, 2)), None, None)])]) is None


def test_bits_go_by_harm_for_their_size():
    costs = {"small": (3, 1), "large": (20, 10), "mild": (1, 10), "tiny": (0.01, 1)}
    options = {name: precision.Option(*x, False) for name, x in costs.items()}
    assert precision.within(options, 11) == {"small", "large"}
    assert precision.within(options, 10) == {"large"}
    assert precision.by_default(options) == {"small"}
    assert precision.with_less_harm(options, {"small"}, 0.5) == {"small", "large"}
