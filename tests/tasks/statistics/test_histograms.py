from collections import Counter as Tally
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import calispan
from calispan.tasks.statistics import counting
from calispan.tasks.statistics.counting import Counter
from calispan.tasks.statistics.histograms import BINS, Histograms
from tests import models
from tests.helpers import FLT_MAX, ROOT, random_samples, warned

any_floats = arrays("u4", st.integers(0, 2500)).map(lambda bits: bits.view("f4")) | arrays(
    "f4", st.integers(0, 40), elements=st.floats(width=32) | st.just(-FLT_MAX)
)


def counted(*parts):
    counter = Counter(1)
    for values in parts:
        counter.add(0, values)
    return drained(counter)


def drained(counter):
    return Histograms.merged([Histograms(*part) for part in counter.drain()])


def total(*parts):
    return Histograms.merged(parts)


def as_dict(histograms):
    assert (np.diff(histograms.cells) > 0).all()
    return dict(zip(histograms.cells.tolist(), histograms.counts.tolist(), strict=True))


def expected(*tensors):
    tally = Tally()
    for column, values in enumerate(tensors):
        values = np.asarray(values, "f4").ravel()
        top = (values[np.isfinite(values) & (values != -FLT_MAX)].view("u4") >> 16).astype(int)
        tally.update((np.where(top == 0x8000, 0, top) + column * BINS).tolist())
    return dict(tally)


@given(any_floats, any_floats, any_floats)
def test_merging_is_exact_associative_and_free_of_order(x, y, z):
    a, b, c = counted(x), counted(y), counted(z)
    whole = expected(np.concatenate([x, y, z]))
    for merged in (
        total(total(a, b), c),
        total(a, total(b, c)),
        total(c, a, b),
        counted(z, x, y),
        total(counted(y), counted(x, z)),
    ):
        assert as_dict(merged) == whole


@given(arrays("f4", 20, elements=st.floats(-(2.0**99), 2.0**99, width=32)))
def test_every_value_lies_in_a_narrow_bin(values):
    lower, upper, counts = counted(values).distribution(0, -np.inf, np.inf)
    lower, upper = np.repeat(lower, counts), np.repeat(upper, counts)
    assert ((lower - 1e-40 <= np.sort(values)) & (np.sort(values) <= upper + 1e-40)).all()
    assert (upper - lower <= np.abs(np.sort(values).astype(float)) / 128 + 1e-40).all()


@pytest.mark.parametrize("count", [2**24, 2**32, 2**53])
def test_counts_do_not_saturate(count):
    one = calispan.record(np.ones((1, 1)), histograms=True)
    counts = Histograms(one.histograms.cells, np.array([count]))
    many = replace(one, statistics={**one.statistics, "histograms": counts})
    calispan.merge(many, "many.zarr")
    calispan.merge(one, "many.zarr", append=True, force=True)
    assert calispan.read_runs("many.zarr").histograms.counts.tolist() == [count + 1]


@pytest.mark.parametrize("method", ["mse", "entropy", "value-percentile"])
def test_ranges_do_not_depend_on_order_or_batching(method):
    samples = random_samples(6, (500,))
    samples[0] *= 50
    found = set()
    for data in (samples, samples[::-1]):
        for cuts in ([0, 6], [0, 1, 6], [0, 2, 5, 6]):
            parts = [calispan.record(data[a:b], histograms=True) for a, b in pairwise(cuts)]
            found.add(calispan.estimate_ranges(calispan.merge(parts), method=method)["input_0"])
    assert len(found) == 1


@pytest.mark.parametrize("build", [models.small_cnn, models.onnx_cnn])
def test_every_tensor_is_counted_and_extremes_stay_the_same(build, tmp_path):
    model = build(tmp_path / ("m.onnx" if build is models.onnx_cnn else "m.tflite"))
    samples = random_samples(7, calispan.load_model(model).inputs[0].shape)
    runs, plain = calispan.record(samples, model, histograms=True), calispan.record(samples, model)
    dumps = [[tensor for _, tensor in calispan.dump(samples, model, sample=i)] for i in range(7)]
    assert as_dict(runs.histograms) == expected(*zip(*dumps, strict=True))
    np.testing.assert_array_equal([runs.minima, runs.maxima], [plain.minima, plain.maxima])


def test_xarray_reads_them_and_released_stores_open():
    calispan.record(np.array([[-1, 0, 0, 2]], "f4"), None, "h.zarr", histograms=True)
    for path in ("h.zarr", ROOT / "tests/released/runs-v1-histograms.zarr"):
        store = xarray.open_zarr(path, consolidated=False)
        assert store.histogram.values.tolist() == [[1, 2, 1]]
        assert store.bin_lower.values.tolist() == pytest.approx([-1, 0, 2], rel=0.01)
        assert as_dict(calispan.read_runs(path).histograms) == expected([-1, 0, 0, 2])


def test_a_tensor_with_no_finite_value_has_an_empty_histogram():
    with warned("NaN"):
        calispan.record(np.full((2, 3), np.nan), None, "h.zarr", histograms=True)
    assert calispan.estimate_ranges("h.zarr", method="mse").flags == ["unobserved"]


def test_methods_that_need_histograms_say_how_to_get_them(calib, cli):
    cli("record", calib, "--histograms", "-o", "with.zarr")
    cli("record", calib, "-o", "without.zarr")
    assert "--histograms -o" in cli("ranges", "without.zarr", "--method", "mse", status=1).err
    excluding = ["ranges", "with.zarr", "--method", "entropy", "--exclude", 3]
    assert "record --exclude" in cli(*excluding, status=1).err


def test_counts_move_to_64_bits_before_a_counter_could_overflow(monkeypatch):
    monkeypatch.setattr(counting, "_MOST_PENDING", 100)
    counter = Counter(2)
    for _ in range(50):
        counter.add(1, np.full(40, 1.0, np.float32))
        assert counter._tables.sum() <= 100
    assert drained(counter).of(1)[1].tolist() == [2000]
    assert drained(counter).cells.size == 0


@pytest.mark.parametrize("common", [0.0, -0.0, 6.0, -FLT_MAX, np.nan, np.inf])
@pytest.mark.parametrize("size", [255, 256, 1500])
def test_a_value_that_fills_half_of_a_tensor_counts_like_any_other(common, size):
    random = np.random.default_rng(size)
    values = random.normal(size=size).astype(np.float32)
    values[random.random(size) < 0.6] = common
    kept = values[np.isfinite(values) & (values != -FLT_MAX)] + np.float32(0)
    bins, counts = np.unique(kept.view("u4") >> 16, return_counts=True)
    np.testing.assert_array_equal(counted(values, values).of(0), [bins, 2 * counts])
