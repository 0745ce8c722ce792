import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import calispan
from calispan.tasks.schemes.scheme import ACTIVATIONS
from tests.helpers import make_runs, refused

F = np.float32
TABLES = arrays(
    "f4",
    st.tuples(st.integers(1, 40), st.just(3)),
    elements=st.floats(-99, 99, width=32) | st.just(np.nan),
)
THIRTY = [0.47818459, 8.48424583, *np.linspace(10, 90, 26), 98.40591775, 99.81245733]


def estimate(values, method, **options):
    table = np.reshape(values, (len(values), -1))
    ranges = calispan.estimate_ranges(make_runs(table, table), method=method, **options)
    return ranges.minima, ranges.maxima


@pytest.mark.parametrize("shift", [0, -50])
@pytest.mark.parametrize(
    ("values", "percent", "expected"),
    [
        *[(range(10), p, 0.09 * p) for p in (0, 1, 50, 99, 100)],
        ([33], 42, 33),
        (THIRTY, 1, 2.7999423468),
        (THIRTY, 3.14, 7.7685039555),
        (THIRTY, 99, 99.4045608497),
    ],
)
def test_ones_percentile_vectors(values, percent, expected, shift):
    found = estimate(np.add(values, shift)[::-1], "percentile", min_percentile=percent)[0]
    np.testing.assert_allclose(found, expected + shift, rtol=1e-5, atol=1e-5)


def test_ones_moving_average_vector():
    assert estimate(range(10), "moving-average", moving_avg_batch=4) == (F(1.1600003), F(3.96))


@given(TABLES, st.floats(0.5, 99.5, width=32))
def test_percentile_to_the_bit(table, p):
    for column, found in zip(
        table.T, estimate(table, "percentile", max_percentile=p)[1], strict=True
    ):
        s = np.sort(column[~np.isnan(column)])
        if len(s) < 2:
            np.testing.assert_equal(found, s[0] if len(s) else np.nan)
            continue
        n = len(s) - 1
        i = math.floor(float(F(n) * F(p)) / 100)
        a = float(F(i) / F(n))
        assert found == s[i] + F((p / 100 - a) / ((i + 1) / n - a)) * (s[i + 1] - s[i])


@given(TABLES, st.integers(1, 9))
def test_moving_average_to_the_bit(table, size):
    alpha = F(1 - float(F(0.1)))
    for column, found in zip(
        table.T, estimate(table, "moving-average", moving_avg_batch=size)[0], strict=True
    ):
        s = column[~np.isnan(column)]
        m = s[:size].min() if len(s) else np.nan
        for start in range(size, len(s), size):
            m = F(float(m * alpha) + float(s[start : start + size].min()) * (1 - float(alpha)))
        np.testing.assert_array_equal(found, m)


@pytest.mark.parametrize(
    ("ends", "dtype", "scale", "zero"),
    [
        ((-11.96226997, 10.79477970), "uint8", 0.08924333, 134),
        ((-11.96226997, 10.79477970), "int8", 0.08924333, 6),
        ((-11.39727776, 12.31481945), "int16", 0.00037582993, 0),
        ((1, 255), "uint8", 1, 0),
        ((-255, -1), "uint8", 1, 255),
        ((-0.5, 254.5), "uint8", 1, 1),
        ((-1e-4, 0), "uint8", 1e-5, 10),
        ((0, 0), "int16", 1e-8, 0),
    ],
)
def test_ones_scales(ends, dtype, scale, zero):
    grid = replace(ACTIVATIONS[dtype], like_one=True).grid(*ends)
    assert grid == (dtype, pytest.approx(scale, rel=1e-6), zero)


@pytest.mark.parametrize("method", ["minmax", "percentile", "moving-average"])
def test_flags_and_corrections(method, cli):
    runs = make_runs([[0, np.nan, -np.inf, 3, -1e9]] * 20, [[1, np.nan, 1, 3, 0]] * 20)
    flags = calispan.estimate_ranges(runs, method=method).flags
    assert flags == ["", "unobserved", "infinite", "zero-width", "absurdly wide"]
    calispan.merge(runs, "r.zarr")
    fixes = ["--set", "layer/1=-1,1", "--set", "op_1=-2.5, 1"]
    outcome = cli("ranges", "r.zarr", "--method", method, *fixes)
    assert "-2.5" in outcome.out
    assert "1 zero-width, 1 absurdly wide." in outcome.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_percentile": 5}, "Choose the method percentile"),
        ({"method": "percentile", "max_percentile": 101}, "from 0 to 100"),
        ({"method": "moving-average", "moving_avg_batch": 0}, "at least 1"),
        ({"corrections": {"layer/7": (0, 1)}}, "Did you mean layer/"),
        ({"corrections": {"layer/0": (0, np.inf)}}, "finite"),
    ],
)
def test_bad_options(options, message):
    with refused(message):
        calispan.estimate_ranges(make_runs([[0]], [[1]]), **options)
