from pathlib import Path

import numpy as np

import calispan
from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.graph.channel_axes import channel_axes
from tests import models


def axes(nodes, shape, **weights):
    path = models.onnx_model(Path("m.onnx"), nodes, {"x": shape}, weights)
    return channel_axes(read_graph(with_content(calispan.load_model(path))))


def test_the_axis_follows_a_transpose_on_either_side_of_a_convolution():
    nodes = [
        ("Transpose", ["x"], "first", {"perm": [0, 3, 1, 2]}),
        ("Conv", ["first", "w"], "conv"),
        ("Relu", ["conv"], "relu"),
        ("Transpose", ["relu"], "y", {"perm": [0, 2, 1, 3]}),
    ]
    found = axes(nodes, (1, 5, 6, 3), w=np.ones((4, 3, 1, 1)))
    assert found == {"x": 3, "first": 1, "conv": 1, "relu": 1, "y": 2}


def test_a_reshape_keeps_the_axis_only_where_it_survives():
    nodes = [
        ("Conv", ["x", "w"], "conv"),
        ("Constant", [], "shape", {"value_ints": [1, 4, 30]}),
        ("Reshape", ["conv", "shape"], "rows"),
        ("Flatten", ["rows"], "flat"),
    ]
    assert axes(nodes, (1, 3, 5, 6), w=np.ones((4, 3, 1, 1))) == {"x": 1, "conv": 1, "rows": 1}


def test_the_nearer_of_two_layers_wins():
    nodes = [
        ("Conv", ["x", "w"], "conv"),
        *[("Neg", [a], b) for a, b in (("conv", "a"), ("a", "b"), ("b", "c"))],
        ("MatMul", ["c", "v"], "y"),
    ]
    found = axes(nodes, (1, 3, 5), w=np.ones((4, 3, 1)), v=np.ones((5, 2)))
    assert [found[name] for name in "abc"] == [1, -1, -1]


def test_weights_may_come_first_or_be_computed_and_other_products_have_none():
    nodes = [("Transpose", ["w"], "turned"), ("MatMul", ["turned", "x"], "y")]
    assert axes(nodes, (1, 3, 5), w=np.ones((3, 4))) == {"x": -2, "y": -2}
    assert axes([("MatMul", ["x", "x"], "y")], (3, 3)) == {}
