"""Recording inside branches, loops, functions and signatures."""

import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from calispan.tasks.core.runs import take_columns
from tests import control_flow
from tests.control_flow import CASES, SHAPE, V, onnx_model
from tests.helpers import entries, random_samples, refused, warned
from tests.references import parse_minmax_hdf5, parse_ommd, run_onert

SAMPLES = random_samples(12, SHAPE)


@pytest.mark.parametrize("name", CASES)
def test_ranges_cover_every_turn_and_only_the_branch_taken(name):
    model, steps = CASES[name](name)
    runs = calispan.record(SAMPLES, model, histograms=True, per_channel=True, chunk_size=5)
    seen = list(map(steps, SAMPLES))
    for tensor in {key for each in seen for key in each}:
        own = runs.select(tensor)
        wanted = [
            (np.min(x[tensor]), np.max(x[tensor])) if tensor in x else (np.nan,) * 2 for x in seen
        ]
        np.testing.assert_allclose(np.hstack([own.minima, own.maxima]), wanted, atol=1e-5)
        values = np.vstack([row for each in seen for row in each.get(tensor, [])])
        np.testing.assert_allclose(runs.channels(tensor).means, values.mean(axis=0), atol=1e-5)
        assert own.to_xarray()["histogram"].sum() == values.size
    assert runs.select(pattern="*product").tensors[0].key.subgraph > 0


@pytest.mark.parametrize("name", ["loop.tflite", "loop.onnx"])
def test_keys_carry_the_subgraph_into_ones_formats(name):
    runs = calispan.record(SAMPLES, CASES[name](name)[0], ["r.bin", "r.h5", "r.zarr"])
    inner = [{key: x for key, x in run.items() if "subg" in key} for run in entries(runs)]
    assert all(inner)
    for found in (parse_ommd(Path("r.bin").read_bytes()), parse_minmax_hdf5("r.h5")):
        assert [{key: x for key, x in run.items() if "subg" in key} for run in found] == inner
    assert entries(calispan.read_runs("r.zarr")) == entries(runs)


def test_onert_takes_the_same_way_through_a_loop():
    """It runs control flow, but refuses to dump the ranges of such a model."""
    model, _ = control_flow.loop("m.circle")
    outputs = np.array(run_onert(model, SAMPLES, dump=False)[0])
    found = calispan.record(SAMPLES, model).select("y").maxima[:, 0]
    np.testing.assert_allclose(found, outputs.max(axis=(1, 2, 3)), atol=1e-5)


@pytest.mark.parametrize("name", ["branch.tflite", "branch.onnx"])
def test_a_branch_that_no_sample_took_is_named_and_gets_no_ranges(name):
    model, _ = CASES[name](name)
    with warned("no sample entered subgraph 2 .the else branch of op_2"):
        ranges = calispan.estimate_ranges(calispan.record(abs(SAMPLES), model))
    assert np.isfinite(ranges["product"]).all() and np.isnan(ranges["other"]).all()
    if name.endswith("onnx"):  # Its quantizer leaves every subgraph in float.
        calispan.export_ranges(ranges, "r.json", to="onnxruntime", model=model)
        assert '"other"' not in Path("r.json").read_text()
    else:
        with refused("no sample entered subgraph 2"):
            calispan.export_ranges(ranges, "r.json", to="ai-edge-quantizer", model=model)


def test_ranges_are_embedded_in_the_subgraphs():
    model, _ = control_flow.loop("m.tflite")
    ranges = calispan.estimate_ranges(calispan.record(SAMPLES, model))
    calispan.export_ranges(ranges, "e.tflite", to="model", model=model)
    graphs = schema.ModelT.InitFromPackedBuf(Path("e.tflite").read_bytes()).subgraphs
    (found,) = (t.quantization for graph in graphs for t in graph.tensors if t.name == b"product")
    assert (*found.min, *found.max) == ranges["product"]


@pytest.mark.parametrize("output", ["old.zarr", "old.h5", "old.bin"])
def test_runs_without_the_inner_columns_take_more_runs_and_give_ranges(output):
    model, _ = control_flow.branch("m.tflite")
    runs = calispan.record(SAMPLES, model)
    outer = [i for i, tensor in enumerate(runs.tensors) if not tensor.key.subgraph]
    calispan.merge(take_columns(runs, outer, [runs.tensors[i] for i in outer]), output)
    with refused("no sample entered"):
        ranges = calispan.estimate_ranges(calispan.read_runs(output, model))
        calispan.export_ranges(ranges, "e.tflite", to="model", model=model)
    calispan.record(SAMPLES, model, output, append=True, force=True)
    both = entries(calispan.read_runs(output))
    assert both[12:] == entries(runs)
    assert both[:12] == [{x: run[x] for x in run if "subg" not in x} for run in entries(runs)]


def test_signatures_are_recorded_apart_and_merged(cli):
    model = control_flow.two_signatures("m.tflite")
    np.save("encode.npy", SAMPLES)
    np.save("decode.npy", short := SAMPLES[..., :4] * 9)
    for name in ("encode", "decode"):
        cli("record", f"{name}.npy", "--model", model, "--signature", name, "-o", f"{name}.zarr")
    cli("merge", "encode.zarr", "decode.zarr", "-o", "all.zarr")
    cli("ranges", "all.zarr", "-o", "r.json")
    ranges = calispan.read_ranges("r.json")
    for key, wanted in {
        "op_0": SAMPLES @ V.T,
        "model_0/subg_1/op_1": np.tile(short, 2) @ V.T,
    }.items():
        assert ranges[key] == pytest.approx((wanted.min(), wanted.max()), 1e-5)
    assert json.loads(cli("inspect", model, "--json").out)["signatures"] == ["encode", "decode"]
    with refused("no signature 'Decode'. Choose from encode, decode"):
        calispan.record(short, model, signature="Decode")


def test_branches_that_use_one_name_and_a_loop_over_a_sequence():
    text = """main (float[1, 8] x) => (float[1, 8] y, seq(float) halves) {
        total = ReduceSum <keepdims = 0> (x)
        test = Greater(total, zero)
        y = If(test) <
            then_branch = a () => (float[1, 8] z) { z = Abs(x) },
            else_branch = b () => (float[1, 8] z) { z = Neg(x) }>
        parts = SplitToSequence <axis = 1> (x)
        halves = SequenceMap(parts) <body = c (float[1, 1] one) => (float[1, 1] sine) {
            sine = Sin(one) }>
    }"""
    runs = calispan.record(SAMPLES, onnx_model("m.onnx", text, zero=np.float32(0)))
    first = SAMPLES.sum(axis=(1, 2)) > 0
    for key, values, rows in [
        (1, abs(SAMPLES), first),
        (2, -SAMPLES, ~first),
        (3, np.sin(SAMPLES), True),
    ]:
        wanted = np.where(rows, values.max(axis=(1, 2)), np.nan)
        np.testing.assert_allclose(
            runs.select(f"model_0/subg_{key}/op_0").maxima[:, 0], wanted, 1e-5
        )
