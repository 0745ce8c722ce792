"""The rotation step in both formats, judged by the runtimes and NumPy."""

import json
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.local import Local
from tests import models
from tests.deployed import sqnr
from tests.model_builder import ModelBuilder
from tests.networks import Net
from tests.stepping import Steps

WIDTH, OUTPUTS = 32, 800
# An input that arrives as int8 has been rounded before anything can rotate it.
OPTIONS = {"io": "float32"}


def spiky(count, tokens=(), seed=0):
    """Any channel may spike, so no factor for each channel helps."""
    random = np.random.default_rng(seed)
    shape = (count, 1, *tokens)
    spikes = np.eye(WIDTH)[random.integers(WIDTH, size=shape)] * random.uniform(0, 40, (*shape, 1))
    return (random.normal(size=spikes.shape) + spikes).astype("f4")


def wide(suffix, outputs=OUTPUTS):
    net = Net(suffix, WIDTH)
    net.dense(net.op("Mul", ["x", np.ones(WIDTH)], "given"), "y", outputs, bias=0.5)
    return net.save("y", net.attention("x", "score"))


def test_it_keeps_the_function_and_gains_on_spikes(net):
    steps = Steps(wide(net.suffix), spiky(200), **OPTIONS)
    assert steps.float_edits("rotation").inputs["given"].rotation == 32
    assert sqnr(steps.wanted, steps.float_outputs("rotation")) > 90
    plain = steps.sqnr("bias correction")
    assert steps.sqnr("rotation") > plain + 1
    assert steps.sqnr("rotation", "rounding") > plain + 1


@pytest.mark.parametrize("reason", ["small layer", "no spikes", "range given"])
def test_where_it_does_not_apply(net, reason):
    even = np.random.default_rng(0).uniform(-1, 1, (64, 1, WIDTH)).astype("f4")
    model = wide(net.suffix, 16 if reason == "small layer" else OUTPUTS)
    pinned = ["given"] if reason == "range given" else []
    steps = Steps(model, even if reason == "no spikes" else spiky(64), pinned=pinned)
    assert steps.stepped("rotation") is None


def test_a_rotated_model_takes_any_number_of_tokens(net):
    weights = np.random.default_rng(0).normal(size=(OUTPUTS, WIDTH)).astype("f4")
    if net.suffix == ".onnx":
        nodes = [("Neg", ["x"], "given"), ("MatMul", ["given", "w"], "y")]
        model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, None, WIDTH)}, {"w": weights.T})
    else:
        builder = ModelBuilder()
        given = builder.op("NEG", [x := builder.input((1, None, WIDTH))], name="given")
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        inputs = [given, builder.constant(weights), -1]
        y = builder.op("FULLY_CONNECTED", inputs, (1, None, OUTPUTS), options, name="y")
        options = schema.BatchMatMulOptionsT(adjY=True)
        score = builder.op("BATCH_MATMUL", [x, x], (1, None, None), options)
        model = builder.save(Path("m.tflite"), [y, score])
    steps = Steps(model, spiky(64, [5]), **OPTIONS)
    for tokens in (1, 7):
        steps.samples = spiky(4, [tokens], seed=1)
        wanted = -steps.samples @ weights.T
        assert sqnr(wanted, steps.float_outputs("rotation").reshape(wanted.shape)) > 90
        assert sqnr(wanted, steps.outputs("rotation").reshape(wanted.shape)) > 30


def test_auto_keeps_it_counts_its_work_and_repeats_it_from_the_recipe(net):
    model, samples = wide(net.suffix), spiky(200)
    first, second = (Path(name + net.suffix) for name in "ab")
    found = calispan.quantize(
        samples, model, first, save_recipe="r.json", scheduler="sync", **OPTIONS
    )
    recipe = json.loads(Path("r.json").read_text())
    assert "rotation" in [step["name"] for step in recipe["steps"]]
    products = WIDTH * OUTPUTS
    assert found.integer_multiply_adds == pytest.approx(products / (products + WIDTH * 32), 0.01)
    calispan.quantize(samples, model, second, recipe="r.json", scheduler="sync")
    assert first.read_bytes() == second.read_bytes()


def test_its_statistic_against_numpy_on_any_schedule(net):
    model, samples = wide(net.suffix), spiky(40)

    def recorded(scheduler, chunk_size):
        plan = calispan.plan(samples, model, chunk_size=chunk_size)
        return execute(replace(plan, optional=("rotated_channels",)).job, Local(scheduler, 2))

    runs = recorded("sync", 40)
    whole = runs.statistics["rotated_channels"]
    figures = whole.of([tensor.name for tensor in runs.tensors].index("given"))
    wanted = samples[:, 0] @ reduce(np.kron, [[[1, 1], [1, -1]]] * 5) / np.sqrt(WIDTH)
    np.testing.assert_allclose(
        [figures.minima, figures.maxima, figures.means, figures.variances],
        [wanted.min(0), wanted.max(0), wanted.mean(0), wanted.var(0)],
        atol=1e-3,
    )
    stored = {name: each.values for name, each in whole.variables(runs.tensors).items()}
    for other in (
        recorded("threads", 3).statistics["rotated_channels"],
        whole.from_variables(stored),
    ):
        for name, each in other.variables(runs.tensors).items():
            assert each.values.tobytes() == stored[name].tobytes()
