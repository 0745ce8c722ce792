from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import calispan
from tests import models
from tests.helpers import FLT_MAX, ROOT, f32, random_samples, refused, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")


def assert_as_numpy(found, tensors, axis):
    rows = (x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, 0) for x in tensors)
    table = np.concatenate([x.reshape(len(x), x[0].size) for x in rows], axis=1).astype(float)
    kept = [row[np.isfinite(row) & (row != -FLT_MAX)] for row in table]
    low, high, means, variances = (
        np.array([figure(row) if len(row) else np.nan for row in kept])
        for figure in (np.min, np.max, np.mean, np.var)
    )
    size = np.nan_to_num(np.maximum(abs(low), abs(high)))
    assert found.axis == axis
    np.testing.assert_array_equal([found.minima, found.maxima], [low, high])
    assert np.isclose(found.means, means, 1e-12, 1e-14 * size, equal_nan=True).all()
    assert np.isclose(found.variances, variances, 1e-9, 1e-28 * size**2, equal_nan=True).all()


def assert_every_tensor(data, model, axes):
    runs = calispan.record(data, model, per_channel=True, chunk_size=2)
    dumps = [calispan.dump(data, model, sample=i) for i in range(len(runs))]
    for column, (tensor, axis) in enumerate(zip(runs.tensors, axes, strict=True)):
        assert_as_numpy(runs.channels(tensor.name), [dump[column][1] for dump in dumps], axis)
    np.testing.assert_array_equal(runs.maxima, calispan.record(data, model).maxima)


@pytest.mark.parametrize(
    ("build", "name", "axes"),
    [
        (models.small_cnn, "m.tflite", [3, 3, 3, 3, 1, 1, 1]),
        (models.small_cnn, "m.circle", [3, 3, 3, 3, 1, 1, 1]),
        (models.onnx_cnn, "m.onnx", [1] * 7),
    ],
)
def test_a_network_agrees_with_numpy(build, name, axes):
    model = build(Path(name))
    assert_every_tensor(random_samples(5, calispan.load_model(model).inputs[0].shape), model, axes)


def test_nan_varying_lengths_transposes_and_scalars():
    nodes = [
        ("Conv", ["x", "w"], "conv"),
        ("Log", ["conv"], "log"),
        ("Transpose", ["log"], "turned", {"perm": [0, 2, 1]}),
        ("Flatten", ["conv"], "flat"),
        ("ReduceMax", ["flat"], "y", {"keepdims": 0}),
    ]
    weights = {"w": random_samples(4, (3, 1))}
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 3, "n")}, weights)
    samples = [random_samples(1, (3, length), length) for length in (5, 70, 1, 32, 33)]
    assert_every_tensor(write_dataset("x.h5", samples), model, [1, 1, 1, 2, None, None])


VALUES = st.floats(width=32) | st.sampled_from([-FLT_MAX, FLT_MAX, -0.0, 1.0])


@given(arrays("f4", array_shapes(min_dims=2, max_dims=4, max_side=4), elements=VALUES))
def test_any_values(samples):
    runs = calispan.record(samples, per_channel=True, chunk_size=2, scheduler="sync")
    assert_as_numpy(runs.channels("input_0"), samples, samples.ndim - 2)


def test_a_small_variance_survives_a_large_mean():
    samples = (1e7 + random_samples(50, (300, 2)).round()).astype("f4")
    assert_as_numpy(calispan.record(samples, per_channel=True).channels("input_0"), samples, 1)


def test_runs_whose_channel_counts_differ_merge_into_one_channel():
    parts = [random_samples(3, (2, width)) for width in (4, 5)]
    merged = calispan.merge([calispan.record(part, per_channel=True) for part in parts])
    assert_as_numpy(merged.channels("input_0"), [*parts[0], *parts[1]], None)


def test_a_tensor_that_is_always_empty():
    calispan.record(write_dataset("x.h5", f32([], [])), None, "r.zarr", per_channel=True)
    found = calispan.read_runs("r.zarr").channels("input_0")
    assert found.axis is None
    np.testing.assert_array_equal(found[1:], np.full((4, 1), np.nan))


def test_runs_without_them_say_how_to_get_them(calib):
    with refused("--per-channel"):
        calispan.record(calib).channels("input_0")


def test_a_released_store_opens_and_grows():
    samples = np.arange(12, dtype="f4").reshape(2, 2, 3)
    stored = ROOT / "tests/released/runs-v1-per-channel.zarr"
    merged = calispan.merge([stored, calispan.record(samples + 1, per_channel=True)])
    assert_as_numpy(merged.channels("input_0"), [*samples, *samples + 1], 1)
