"""Which parts an output has, judged through `compare` on models with a known error."""

from pathlib import Path

import numba
import numpy as np
import pytest

import calispan
from calispan.tasks.core import error_loops
from calispan.tasks.support.compiling import for_finite_values
from tests import models
from tests.helpers import random_samples, write_dataset

SIGNS = np.float32([[[1, -1]], [[-1, 1]]] * 2)


def parts(nodes, data, shape, exact, damaged):
    """The constant `knob` has one value in the float model, and another in its twin."""
    paths = [
        models.onnx_model(Path(f"{name}.onnx"), nodes, {"x": shape}, {"knob": value})
        for name, value in (("exact", exact), ("damaged", damaged))
    ]
    return {part.part: part for part in calispan.compare(data, *paths).scores.parts}


def test_pieces_are_found_behind_a_transpose_when_lengths_vary():
    nodes = [
        ("Mul", ["x", "knob"], "small"),
        ("Concat", ["x", "small"], "inner", {"axis": 1}),
        ("Concat", ["inner", "x"], "joined", {"axis": 1}),
        ("Transpose", ["joined"], "y", {"perm": [0, 2, 1]}),
    ]
    data = write_dataset("x.h5", [random_samples(1, (length, 3)) for length in (2, 5, 40)])
    found = parts(nodes, data, (1, "n", 3), 1e-4, 1.1e-4)
    assert {name: part.sqnr_db for name, part in found.items() if name != "whole"} == {
        "piece x": np.inf,
        "piece small": pytest.approx(20, abs=0.01),
    }


@pytest.mark.parametrize("width", [64, 65])
def test_channels_count_up_to_64(width):
    knob = np.ones(width)
    knob[7] = 0
    found = parts(
        [("Mul", ["x", "knob"], "y")],
        random_samples(9, (1, width)),
        (1, width),
        np.ones(width),
        knob,
    )
    assert [name for name, part in found.items() if part.ruined] == ["channel 7"] * (width == 64)


def test_probabilities_are_one_part_also_beside_others():
    nodes = [("Add", ["x", "knob"], "logits"), ("Softmax", ["logits"], "p")]
    data, rare = random_samples(9, (1, 3)), ([0, 0, -20], [0, 0, -90])
    assert list(parts(nodes, data, (1, 3), *rare)) == ["whole"]
    found = parts([*nodes, ("Concat", ["p", "x"], "y", {"axis": 1})], data, (1, 3), *rare)
    assert list(found) == ["whole", "piece p", "piece x", "channel 3", "channel 4", "channel 5"]


def test_a_zero_part_is_judged_on_the_whole_outputs_scale():
    data = SIGNS
    found = parts([("Mul", ["x", "knob"], "y")], data, (1, 2), [2**0.5, 0], [2**0.5, 0.1])
    assert found["channel 1"].sqnr_db == pytest.approx(20, abs=0.01)


def test_a_non_finite_part_and_another_shape_are_ruined():
    data = SIGNS
    found = parts([("Mul", ["x", "knob"], "y")], data, (1, 2), [1, 1], [1, np.nan])
    assert [(part.ruined, part.fault) for part in found.values()] == [
        (True, "is not finite"),
        (False, ""),
        (True, "is not finite"),
    ]
    found = parts([("Mul", ["x", "knob"], "y")], data, (1, 2), [1], np.ones((1, 1, 1)))
    assert found["whole"].fault == "has another shape"


def test_a_nan_is_seen_after_loops_for_finite_values_were_compiled():
    for_finite_values(lambda x: x**2)(2.0)
    sums, loop = np.zeros((2, 4)), numba.njit(error_loops.add_to_parts.py_func)
    loop(np.ones(1), np.full(1, np.nan), np.zeros(1, np.intp), np.zeros(0, bool), sums)
    assert sums[1].tolist() == [1, np.inf, 1, 1]
