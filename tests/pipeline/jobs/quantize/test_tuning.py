"""`auto` from end to end: what it keeps, what it says, and the form that it writes."""

import json
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.pipeline.execution import graph
from calispan.pipeline.measuring import timing
from calispan.pipeline.quantizing.builder import Builder
from calispan.pipeline.quantizing.evaluator import RuntimeEvaluator
from calispan.tasks.inference.runner import Runner
from tests import models
from tests.deployed import constants, infer, sqnr
from tests.helpers import random_samples, refused, warned
from tests.networks import with_outliers


def kept(result):
    return [row["step"] for row in result.steps if row["kept"]]


def test_it_prints_each_gain_and_its_recipe_gives_the_same_bytes(net, run, samples):
    model = with_outliers(net)
    output, outcome = run(model, "--save-recipe", "r.json", method="auto")
    assert "What each step gained" in outcome.out and "Speed: " in outcome.out
    gains = {x["name"]: x["gain_db"] for x in json.loads(Path("r.json").read_text())["steps"]}
    content, wanted = output.read_bytes(), infer(model, samples)
    assert gains["smoothing"] > 3
    assert run(model, "--recipe", "r.json", method="auto")[0].read_bytes() == content
    assert sqnr(wanted, infer(output, samples)) > sqnr(wanted, infer(run(model)[0], samples)) + 10


def test_candidates_hold_the_plain_model_and_the_published_one(net, samples):
    model, output = with_outliers(net), Path(f"q{net.suffix}")
    result = calispan.quantize(samples, model, output)
    assert "minmax" in result.candidates and next(iter(result.candidates)) == result.method
    compared = calispan.compare(samples[list(result.scored_samples)], model, output)
    assert compared.scores.sqnr_db == pytest.approx(result.scores.sqnr_db)
    assert calispan.quantize(samples, model, output, method="mse", overwrite=True).steps == []


@pytest.mark.thorough(but="onnx")
def test_the_model_is_the_same_on_any_schedule_and_after_an_interruption(net, samples, monkeypatch):
    def made(**options):
        calispan.quantize(samples, model, output, overwrite=True, **options)
        return output.read_bytes()

    model, output, calls, work = with_outliers(net), Path(f"q{net.suffix}"), count(), graph._work
    expected = made(scheduler="sync")
    assert made(scheduler="threads", workers=3) == expected

    def interrupted(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return work(*arguments)

    monkeypatch.setattr(graph, "_work", interrupted)
    with pytest.raises(KeyboardInterrupt):
        made(scheduler="sync", runs="kept.zarr")
    assert made(scheduler="sync", runs="kept.zarr") == expected


@pytest.mark.thorough(but="onnx")
def test_a_killed_job_resumes_its_tuning_and_its_search(uneven, samples, monkeypatch):
    def counted(self, recipes):
        builds.extend(recipes)
        if len(builds) > most:
            raise KeyboardInterrupt
        return run(self, recipes)

    def made(**options):
        builds.clear()
        calispan.quantize(
            samples, uneven, output, min_sqnr=34, io="float32", overwrite=True, **options
        )
        return output.read_bytes()

    builds, most, run, output = [], 1000, RuntimeEvaluator.run, uneven.with_stem("q")
    monkeypatch.setattr(RuntimeEvaluator, "run", counted)
    expected, total = made(), len(builds)
    most = total - 2
    with pytest.raises(KeyboardInterrupt):
        made(runs="kept.zarr")
    assert made(runs="kept.zarr") == expected
    assert len(builds) <= 4 < total / 3


def test_the_float_model_runs_once_on_each_scored_sample(net, samples, monkeypatch):
    def counted(self, chunk, sample, inputs):
        seen.update([sample] * (not self._guarded))
        return run(self, chunk, sample, inputs)

    seen, run = Counter(), Runner.run
    monkeypatch.setattr(Runner, "run", counted)
    result = calispan.quantize(samples, with_outliers(net), f"q{net.suffix}", dtype="int8")
    assert len(result.candidates) > 5 and seen == dict.fromkeys(result.scored_samples, 1)


def test_a_step_that_changes_the_float_function_is_left_out(net, samples, monkeypatch):
    def faulty(self, recipe):
        edits = float_edits(self, recipe)
        inputs = {x: edit._replace(scale=edit.scale * 1.002) for x, edit in edits.inputs.items()}
        return replace(edits, inputs=inputs)

    float_edits = Builder.float_edits
    monkeypatch.setattr(Builder, "float_edits", faulty)
    result = calispan.quantize(samples, with_outliers(net), f"q{net.suffix}")
    assert "smoothing" not in kept(result)
    assert next(row for row in result.steps if row["step"] == "smoothing")["gain_db"] > 0


def test_the_tuned_float_model_gives_the_same_and_comes_with_ranges(net, samples):
    model, tuned = with_outliers(net), Path(f"tuned{net.suffix}")
    assert "smoothing" in kept(
        calispan.quantize(samples, model, f"q{net.suffix}", tuned_float=tuned)
    )
    assert sqnr(infer(model, samples), infer(tuned, samples)) > 90
    if net.suffix == ".onnx":
        low, high = calispan.read_ranges("tuned.ranges.json")["far/smoothed"]
    else:
        tensors = schema.ModelT.InitFromPackedBuf(tuned.read_bytes()).subgraphs[0].tensors
        stored = next(x.quantization for x in tensors if x.name == b"far/smoothed")
        low, high = stored.min[0], stored.max[0]
    assert -20 < low < 0 < high < 20
    with refused("exists"):
        calispan.quantize(samples, model, f"other{net.suffix}", tuned_float=tuned)


def test_a_slower_model_is_written_with_a_warning(net, samples, monkeypatch):
    """The clock says that each run of the float model takes 1 ms, and of the other 2 ms."""
    ticks = (0.003 * turn + offset for turn in count() for offset in (0, 0.001, 0.001, 0.003))
    monkeypatch.setattr(timing, "_MOST_RUNS", 3)
    clock = iter([0, *(next(ticks) for _ in range(12))])
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": clock.__next__}))
    with warned("0.50 times its speed"):
        result = calispan.quantize(
            samples, net.save(net.dense("x", "y")), f"q{net.suffix}", method="minmax"
        )
    assert result.speed == pytest.approx(0.5)


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("length", [5, "tokens"])
def test_onnx_runtime_fuses_every_product_and_the_table_is_int8(length, dtype):
    random = np.random.default_rng(0)
    table = random.normal(size=(50, 16)) * 10.0 ** random.uniform(-1, 1, (50, 1))
    weights = {"table": table, "ones": np.ones(16), "b": random.normal(size=16)}
    weights |= {name: random.normal(0, 0.2, (16, 16)) for name in ("wq", "wk", "wo")}
    nodes = [
        ("Gather", ["table", "ids"], "rows"),
        ("LayerNormalization", ["rows", "ones", "b"], "normed"),
        ("MatMul", ["normed", "wq"], "q0"),
        ("Add", ["q0", "b"], "q"),
        ("MatMul", ["normed", "wk"], "k"),
        ("Transpose", ["k"], "kt", {"perm": [0, 2, 1]}),
        ("MatMul", ["q", "kt"], "scores"),
        ("MatMul", ["scores", "normed"], "mixed"),
        ("MatMul", ["mixed", "wo"], "out"),
        ("Add", ["out", "rows"], "summed"),
        ("LayerNormalization", ["summed", "ones", "b"], "y"),
    ]
    model = models.onnx_model(Path("m.onnx"), nodes, {"ids": (1, length)}, weights)
    samples = random.integers(0, 50, (64, 1, 5))
    result = calispan.quantize(samples, model, "q.onnx", dtype=dtype)
    assert not result.exceptions
    unseen = random.integers(0, 50, (16, 1, 5 if length == 5 else 4))
    assert (
        sqnr(infer(model, unseen), infer("q.onnx", unseen)) > 25 and result.integer_weights > 0.95
    )
    onnx.checker.check_model("q.onnx", full_check=True)
    assert {node.domain for node in onnx.load("q.onnx").graph.node} == {""}
    stored = {x.shape: x for x in constants("q.onnx") if x.dtype == np.int8}
    nearest = np.rint(table / abs(table).max(axis=1, keepdims=True) * 127)
    assert abs(stored[50, 16] - nearest).max() <= 1 and abs(stored[16, 16]).max() == 64

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession("q.onnx", options)
    kinds = Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)
    dynamic = kinds["DynamicQuantizeMatMul"] + kinds["MatMulIntegerToFloat"]
    assert (kinds["QGemm"], dynamic) == ((3, 0) if dtype else (0, 3))
    assert (kinds["DequantizeLinear"], kinds["SkipLayerNormalization"]) == (1, 0)


def test_a_norm_that_only_layers_read_takes_their_smoothing_in():
    random, wide = np.random.default_rng(0), 1 + 30 * np.eye(16)[0]
    weights = {
        "g": wide,
        "b": 40 * np.eye(16)[1],
        "w": random.normal(size=(16, 16)) / wide[:, None],
    }
    nodes = [("LayerNormalization", ["x", "g", "b"], "n"), ("MatMul", ["n", "w"], "y")]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 4, 16)}, weights)
    samples = random_samples(64, (1, 4, 16))
    result = calispan.quantize(samples, model, "q.onnx", tuned_float="t.onnx")
    kinds = [node.op_type for node in onnx.load("t.onnx").graph.node]
    assert "smoothing" in kept(result) and kinds == ["LayerNormalization", "MatMul", "Add"]
    assert sqnr(infer(model, samples), infer("t.onnx", samples)) > 90


def test_weights_that_two_layers_share_are_tuned_for_each():
    weights = {"w": np.random.default_rng(0).normal(0, 0.3, (16, 16)), "far": np.eye(16)[0] * 40}
    nodes = [("MatMul", ["x", "w"], "a"), ("Add", ["a", "far"], "b"), ("MatMul", ["b", "w"], "y")]
    model, samples = (
        models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 16)}, weights),
        random_samples(64, (1, 16)),
    )
    assert "smoothing" in kept(calispan.quantize(samples, model, "q.onnx", tuned_float="t.onnx"))
    assert sqnr(infer(model, samples), infer("t.onnx", samples)) > 90


def test_int16_leaves_room_for_what_calibration_did_not_see(net):
    model, unseen = net.save(net.dense("x", "y")), random_samples(200, (1, 16), seed=1) * 1.5
    calispan.quantize(random_samples(40, (1, 16)), model, f"q{net.suffix}", dtype="int16")
    assert sqnr(infer(model, unseen), infer(f"q{net.suffix}", unseen)) > 40
