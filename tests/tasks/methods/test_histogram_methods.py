import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import calispan
from calispan.tasks.methods.entropy import best_bin_count
from tests.helpers import warned

RANDOM = np.random.default_rng(0)
SHAPES = {
    "normal": RANDOM.normal(size=50_000),
    "relu": np.maximum(RANDOM.laplace(size=50_000), 0),
    "relu6": np.clip(RANDOM.normal(0, 3, 50_000), 0, 6),
    "skewed": RANDOM.gamma(2, size=50_000) - 1,
    "heavy": RANDOM.standard_t(4, 50_000),
    "negative": -RANDOM.lognormal(size=50_000),
    "softmax": RANDOM.dirichlet(np.full(100, 0.05), 500).ravel(),
}


def estimated(values, method, **options):
    runs = calispan.record(np.asarray(values, "f4")[None], histograms=True, scheduler="sync")
    return calispan.estimate_ranges(runs, method=method, **options)["input_0"]


def error(values, low, high, bits, symmetric):
    """The real mean squared error of quantizing these values."""
    low, high = min(low, 0), max(high, 0)
    if symmetric:
        last = 2 ** (bits - 1) - 1
        first, step = -last, max(-low, high) / last
    else:
        step = (high - low) / (2**bits - 1)
        first = np.round(low / step)
        last = first + 2**bits - 1
    return np.mean((np.clip(np.round(values / step), first, last) * step - values) ** 2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "symmetric"), [("uint8", False), ("int8", True), ("int16", True), ("int16", False)]
)
def test_mse_agrees_with_a_search_on_the_raw_values(shape, dtype, symmetric):
    values, bits = SHAPES[shape], 16 if dtype == "int16" else 8
    shares = np.linspace(0.4, 1, 25)
    pairs = (
        zip(shares, shares, strict=True) if symmetric else ((a, b) for a in shares for b in shares)
    )
    tried = {(min(values.min(), 0) * a, max(values.max(), 0) * b) for a, b in pairs}
    best = min(error(values, *ends, bits, symmetric) for ends in tried)
    ours = estimated(values, "mse", dtype=dtype, symmetric=symmetric)
    assert 10 * np.log10(error(values, *ours, bits, symmetric) / best) < 0.15


def test_mse_clips_where_that_pays():
    values = np.random.default_rng(0).laplace(size=2_000_000)
    ours = estimated(values, "mse")
    assert error(values, *ours, 8, False) < 0.7 * error(
        values, values.min(), values.max(), 8, False
    )


@given(
    arrays("f4", st.integers(1, 300), elements=st.floats(-1e6, 1e6, width=32)), st.floats(0, 100)
)
def test_value_percentile_agrees_with_numpy(values, percent):
    found = estimated(values, "value-percentile", min_percentile=percent)[0]
    around = [np.percentile(values, percent, method=side) for side in ("lower", "higher")]
    wanted = np.percentile(values.astype(float), percent)
    assert abs(found - wanted) <= np.abs(around).max() / 128 + 1e-38


def test_entropy_agrees_with_the_definition():
    histogram = np.histogram(np.abs(SHAPES["heavy"]), 512)[0].astype(float)

    def divergence(kept, levels=32):
        p = histogram[:kept].copy()
        p[-1] += histogram[kept:].sum()
        q = np.zeros(kept)
        for level in range(levels):
            part = slice(kept * level // levels, kept * (level + 1) // levels)
            q[part] = histogram[part].sum() / max(1, np.count_nonzero(p[part]))
        with np.errstate(divide="ignore"):
            return np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0]))

    assert best_bin_count(histogram, 32) == min(range(512, 31, -4), key=divergence) < 512


def test_entropy_drops_a_lone_outlier():
    assert 3 < estimated([*SHAPES["normal"], 40], "entropy")[1] < 6


@pytest.mark.parametrize("method", ["mse", "entropy", "value-percentile"])
def test_constants_and_infinities(method):
    for constant in (0, 2.5, -3e38):
        assert estimated([constant] * 9, method) == pytest.approx((constant, constant))
    with warned("infinity"):
        assert estimated([1, 2, np.inf], method) == pytest.approx((1, 2), rel=0.01)
