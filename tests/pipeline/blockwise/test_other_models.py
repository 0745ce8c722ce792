"""Weights in blocks, for models and data that are unlike a decoder's."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import calispan
from calispan.pipeline.blockwise import rounding
from calispan.tasks.blockwise.grams import grams_of, solved, weighed
from tests import models
from tests.deployed import infer, sqnr
from tests.helpers import random_samples


def model(nodes, inputs, **shapes):
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    return models.onnx_model(Path("m.onnx"), nodes, inputs, weights)


def alike(count, tokens):
    """Their columns vary together, which is what GPTQ gains from."""
    return random_samples(count, (tokens, 8)) @ random_samples(8, (64,)) / 3


def score(data, unseen):
    calispan.quantize(data, "m.onnx", "q.onnx", weight_bits=4, overwrite=True)
    return sqnr(*(infer(x, unseen) for x in ("m.onnx", "q.onnx")))


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
def test_one_value_that_is_not_finite_costs_only_its_token():
    model([("MatMul", ["x", "w"], "y")], {"x": ("n", 64)}, w=(64, 32))
    data, unseen = np.split(alike(80, 4), [64])
    clean = score(data, unseen)
    data[3, 1, 5], data[7, 0, 0] = np.nan, np.inf
    assert score(data, unseen) > clean - 1


def test_a_sample_may_give_a_layer_no_token():
    rows, none = random_samples(20, (16,)), np.zeros((0, 16), np.float32)
    empty, whole = weighed(none, (none, none), None), weighed(rows, (rows, rows), None)
    np.testing.assert_array_equal(grams_of([empty, whole])["gram"], grams_of([whole])["gram"])
    assert solved([grams_of([empty])]) is None


def test_a_layer_after_pooling_learns_from_every_sample(monkeypatch):
    def watched(parts, **options):
        parts = list(parts)
        tokens.append(sum(int(x["tokens"]) for x in parts))
        return solved(parts, **options)

    nodes = [
        ("MatMul", ["x", "w"], "hidden"),
        ("ReduceMax", ["hidden"], "pooled", {"axes": [0]}),
        ("MatMul", ["pooled", "v"], "y"),
    ]
    model(nodes, {"x": (256, 64)}, w=(64, 32), v=(32, 16))
    tokens = []
    monkeypatch.setattr(rounding, "solved", watched)
    calispan.quantize(alike(64, 256), "m.onnx", "q.onnx", weight_bits=4)
    assert tokens[-1] == 56  # An eighth is held out.


def test_an_embedding_that_joins_after_a_layer_is_packed():
    nodes = [
        ("MatMul", ["x", "w"], "dense"),
        ("Gather", ["table", "ids"], "sparse"),
        ("Concat", ["dense", "sparse"], "both", {"axis": 1}),
        ("MatMul", ["both", "v"], "y"),
    ]
    path = model(nodes, {"x": (1, 64), "ids": (1,)}, w=(64, 32), table=(500, 32), v=(64, 16))
    data = {"x": alike(64, 1), "ids": np.arange(64)[:, None]}
    assert calispan.quantize(data, path, "q.onnx", weight_bits=4).integer_weights > 0.99


def test_a_constant_that_is_applied_both_ways_is_stored_once():
    nodes = [
        ("MatMul", ["x", "w"], "code"),
        ("MatMul", ["code", "v"], "mixed"),
        ("Gemm", ["mixed", "w"], "y", {"transB": 1}),
    ]
    model(nodes, {"x": ("n", 64)}, w=(64, 32), v=(32, 32))
    assert score(*np.split(alike(80, 4), [64])) > 20
    assert [x.op_type for x in onnx.load("q.onnx").graph.node].count("MatMulNBits") == 1
