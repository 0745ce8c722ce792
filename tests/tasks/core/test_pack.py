import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import calispan
from tests.helpers import refused

DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "?", ">f4"]


@given(st.data())
def test_equals_numpy_stack(data):
    shape = data.draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    one = arrays(data.draw(st.sampled_from(DTYPES)), shape)
    tensors = data.draw(st.lists(one, min_size=1, max_size=4))
    axis = data.draw(st.integers(-len(shape) - 1, len(shape)))
    np.testing.assert_array_equal(
        calispan.pack(tensors, axis), np.stack(tensors, axis), strict=True
    )


@pytest.mark.parametrize(
    ("axis", "flat"), [(0, [1, 4, 2, 5, 3, 6]), (1, [1, 2, 3, 4, 5, 6]), (-1, [1, 2, 3, 4, 5, 6])]
)
def test_ones_vectors(axis, flat):
    assert calispan.pack([[1, 4], [2, 5], [3, 6]], axis).ravel().tolist() == flat


def test_ones_matrices():
    packed = calispan.pack(np.arange(1, 13).reshape(2, 2, 3), 1)
    assert packed.ravel().tolist() == [1, 2, 3, 7, 8, 9, 4, 5, 6, 10, 11, 12]


@pytest.mark.parametrize(
    ("tensors", "axis", "message"),
    [
        ([[1, 4], [2, 5]], 2, "Use -2 to 1"),
        ([[1, 4], [2, 5]], -3, "Use -2 to 1"),
        ([[1, 4], [2]], 0, r"tensor 1, int64 \(1,\)"),
        ([[1], [2.0]], 0, "tensor 1, float64"),
        ([], 0, "at least one"),
    ],
)
def test_refusals(tensors, axis, message):
    with refused(message):
        calispan.pack(tensors, axis)
