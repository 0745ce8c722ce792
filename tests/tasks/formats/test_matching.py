import numpy as np
import pytest

import calispan
from tests import models
from tests.helpers import entries, make_runs, refused

NAN = np.nan


def stored(name, *rows, digest=""):
    calispan.merge(make_runs(rows, rows, digest), name)
    return name


def test_digests_decide_where_both_have_one():
    first, second = stored("a.h5", [1, 2], digest="a" * 64), stored("b.h5", [1, 2], digest="b" * 64)
    with refused(r"b\.h5 and a\.h5 are not of the same model: the digests"):
        calispan.merge([first, stored("c.bin", [1, 2]), second])


@pytest.mark.parametrize("order", [1, -1])
def test_a_shorter_list_of_keys_is_another_model(order):
    with refused(r"only b\.bin has op_1"):
        calispan.merge([stored("a.bin", [1, 2]), stored("b.bin", [1, 2, 3])][::order])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([[1, NAN, 3]], [[1, 2, 3]]),
        ([[1, 2, NAN]], [[1, 2, 3], [1, 2, NAN]]),
        ([[NAN, NAN, NAN]], [[1, 2, 3]]),
    ],
)
def test_unobserved_tensors_do_not_make_another_model(first, second):
    merged = calispan.merge([stored("a.bin", *first), stored("b.bin", *second)])
    np.testing.assert_array_equal(merged.minima, first + second)


def test_a_model_names_the_keys(cnn, calib, tmp_path):
    recorded = calispan.record(calib, cnn, "runs.bin")
    named = calispan.read_runs("runs.bin", cnn)
    assert named.tensors == recorded.tensors
    assert entries(named) == entries(recorded)
    for length in (2, 9):
        with refused("not recorded from"):
            calispan.read_runs("runs.bin", models.chain(tmp_path / "m.tflite", ["NEG"] * length))
