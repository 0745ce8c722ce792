"""The flags that set precision, and what the result keeps of the float model."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

import calispan
from calispan.tasks.backends.litert import flatbuffer
from tests import models
from tests.deployed import activation_types, infer, sqnr, weight_types
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder
from tests.networks import Net


def test_min_sqnr_raises_the_layers_that_harm_most(uneven, run, samples):
    before = json.loads(run(uneven, "--json")[1].out)
    output, outcome = run(uneven, "--min-sqnr", 28, "--json")
    after, unseen = json.loads(outcome.out), random_samples(200, (1, 16), seed=1)
    assert before["sqnr_db"] < 22 and not before["held_out"]
    assert after["sqnr_db"] >= 28 and after["held_out"]
    assert sqnr(infer(uneven, unseen), infer(output, unseen)) > 27
    raised = {row["name"]: row["precision"] for row in after["exceptions"]}
    assert raised["second"] == "dynamic" and not {"first", "y"} & raised.keys()
    assert weight_types(output) == ["int8"] * 3 and after["integer_multiply_adds"] == 1
    assert after["size"] == output.stat().st_size


def test_a_bar_that_needs_every_layer_is_refused(uneven, run, samples):
    assert "Ask for less" in run(uneven, "--min-sqnr", 90, "--io", "float32", status=1)[1].err
    assert "at least 32" in run(uneven, "--min-sqnr", 20, data=samples[:31], status=1)[1].err
    assert "decibels" in run(uneven, "--min-sqnr", "nan", status=1)[1].err


def test_on_compare_it_only_sets_the_status(uneven, run, cli):
    command = ["compare", "data.npy", "--model", uneven, "--quantized", run(uneven)[0]]
    passed, failed = cli(*command, "--min-sqnr", 10), cli(*command, "--min-sqnr", 60, status=1)
    assert passed.out == failed.out and "not 60" in failed.err


@pytest.mark.parametrize("pattern", ["second", "sec*", "op_2"])
def test_keep_float_by_name_glob_or_key(pattern, uneven, run):
    assert weight_types(run(uneven, "--keep-float", pattern)[0]) == ["float32", "int8", "int8"]


def test_patterns_repeat_take_types_and_must_match(uneven, run):
    output, outcome = run(uneven, "--keep-float", "aDD", "--keep-float", "y", "--json")
    assert [row["name"] for row in json.loads(outcome.out)["exceptions"]] == ["back", "y"]
    assert weight_types(output) == ["int8", "int8", "float32"]
    for flag in ("--keep-float", "--keep-int16"):
        said = run(uneven, flag, "secnod", status=1)[1].err
        assert (
            f"{flag} 'secnod' matches no" in said and "second?" in said and "Recording" not in said
        )


def test_keep_int16(uneven, run, samples):
    plain = sqnr(infer(uneven, samples), infer(run(uneven)[0], samples))
    output, _ = run(uneven, "--keep-int16", "second", "--keep-int16", "back", "--integer-only")
    assert sqnr(infer(uneven, samples), infer(output, samples)) > plain + 8
    assert activation_types(output) == {"int8", "int16"}


def test_a_float_layer_between_integer_ones_stays_float_when_deployed(run):
    net = Net(".onnx")
    model = net.save(net.dense(net.dense(net.dense("x", "a"), "b"), "y"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "deployed.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(run(model, "--keep-float", "b")[0], options)
    kinds = [node.op_type for node in onnx.load("deployed.onnx").graph.node]
    assert (kinds.count("QGemm"), kinds.count("Gemm")) == (2, 1)


def test_integer_only_leaves_no_float_operator(net, run, samples):
    net.op("Sub", [net.op("Tanh", [net.dense("x", "h")], "t"), "h"], "d")
    model = net.save(net.dense("d", "y"))
    output, _ = run(model, "--integer-only")
    assert sqnr(infer(model, samples), infer(output, samples)) > 25
    assert activation_types(output) == {"int8"}
    if net.suffix == ".onnx":
        nodes = onnx.load(output).graph.node
        makers = {node.output[0]: node.op_type for node in nodes}
        for node in (node for node in nodes if "Linear" not in node.op_type):
            assert {makers[name] for name in node.input} == {"DequantizeLinear"}
            assert [n.op_type for n in nodes if node.output[0] in n.input] == ["QuantizeLinear"]


def test_integer_only_names_what_stands_in_its_way(detector, run):
    assert "The cause is y (Concat" in run(detector, "--integer-only", status=1)[1].err.replace(
        "ONCATENATION", "oncat"
    )
    assert "contradict" in run(detector, "--integer-only", "--keep-float", "y", status=1)[1].err
    net = Net(".tflite")
    model = net.save(net.op("Sin", [net.dense("x", "h")], "y"))
    assert (
        "cannot be --integer-only. In float: y (SIN)"
        in run(model, "--integer-only", status=1)[1].err
    )


def test_integer_only_meets_a_bar_with_16_bits(uneven, run):
    assert activation_types(run(uneven, "--integer-only", "--min-sqnr", 26)[0]) == {"int8", "int16"}


@pytest.mark.parametrize("last", [[], ["--keep-float", "y"], ["--dtype", "int16"]])
@pytest.mark.parametrize("io", [None, "int8", "uint8", "float32"])
def test_the_type_of_a_tflites_ends(io, last, run, samples):
    net = Net(".tflite")
    model = net.save(net.dense(net.dense("x", "h"), "y"))
    output, outcome = run(model, "--json", *last, *(["--io", io] if io else []))
    interpreter = Interpreter(str(output))
    ends = interpreter.get_input_details() + interpreter.get_output_details()
    wanted = io or ("int16" if "int16" in last else "int8")
    assert [(end["name"], np.dtype(end["dtype"]).name) for end in ends] == [
        ("x", wanted),
        ("y", wanted),
    ]
    stated = [(row["scale"], row["zero_point"]) for row in json.loads(outcome.out)["io"]]
    np.testing.assert_allclose(
        stated, [end["quantization"] for end in ends if io != "float32"], 1e-6
    )
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


def test_repair_never_goes_against_an_explicit_type(detector, run):
    said = run(detector, "--io", "int8", status=1)[1].err
    assert ("--io float32" if detector.suffix == ".tflite" else "Leave --io out") in said


def test_a_tflite_keeps_its_names_order_signature_axes_and_files(run):
    flat = ModelBuilder()
    b, a = flat.input((None, 4), name="b"), flat.input((None, 4), name="a")
    total = flat.op("ADD", [a, b], name="sum")
    outputs = [
        flat.op("SIN", [total], name="wave"),
        total,
        flat.op("RELU", [total], name="kept"),
        a,
    ]
    model = flat.save(Path("m.tflite"), outputs)
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr("labels.txt", "cat")
    data = (random_samples(20, (1, 4)), random_samples(20, (1, 4), seed=1))
    calispan.quantize(data, model, "q.tflite", method="minmax")

    def outline(path):
        interpreter = Interpreter(str(path))
        runner = interpreter.get_signature_runner()
        ends = interpreter.get_input_details() + interpreter.get_output_details()
        signed = {**runner.get_input_details(), **runner.get_output_details()}
        assert {name: x["index"] for name, x in signed.items()} == {
            x["name"]: x["index"] for x in ends
        }
        return [
            (x["name"], x["shape_signature"].tolist()) for x in ends
        ], interpreter.get_signature_list()

    assert outline("q.tflite") == outline(model)
    assert zipfile.Path("q.tflite", "labels.txt").read_text() == "cat"


@pytest.mark.parametrize(("opset", "flags"), [(11, []), (17, []), (17, ["--keep-int16", "h"])])
def test_an_onnx_model_keeps_its_ends_and_metadata(opset, flags, run):
    nodes = [("MatMul", ["x", "w"], "h"), ("Relu", ["h"], "z"), ("MatMul", ["z", "w"], "a")]
    weights = {"w": random_samples(16, (16,))}
    path = models.onnx_model(
        Path("m.onnx"), nodes, {"x": ("batch", 16)}, weights, outputs=["z", "a"], opset=opset
    )
    before = onnx.load(path)
    onnx.helper.set_model_props(before, {"classes": "cat,dog"})
    before.doc_string, before.model_version, before.producer_name = "Pets", 3, "trainer"
    onnx.save(before, path)
    after = onnx.load(run(path, *flags)[0])
    onnx.checker.check_model(after, full_check=True)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    for field in ("metadata_props", "doc_string", "model_version", "producer_name"):
        assert getattr(after, field) == getattr(before, field)


def test_plain_onnx_is_as_onnx_runtimes_quantizer_writes_it():
    from onnxruntime import quantization

    model, data = models.onnx_cnn(Path("m.onnx")), random_samples(30, (1, 3, 8, 8))
    # A range of the convolution's own keeps the norm after it from being folded.
    own = {"conv": calispan.estimate_ranges(calispan.record(data, model))["conv"]}
    result = calispan.quantize(data, model, "ours.onnx", method="minmax", corrections=own)
    calispan.export_ranges(result.ranges, "cache.json", model, to="onnxruntime")
    options = {"calibration_cache_path": "cache.json", "per_channel": True, "reduce_range": True}
    quantization.quantize_static(model, "theirs.onnx", None, **options)

    def outline(path):
        graph = onnx.load(path).graph
        stored = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
        grids = [
            [stored[x].item() for x in n.input[1:]]
            for n in graph.node
            if n.op_type == "QuantizeLinear"
        ]
        return [n.op_type for n in graph.node if "Linear" not in n.op_type], grids

    (ours, our_grids), (theirs, their_grids) = outline("ours.onnx"), outline("theirs.onnx")
    assert ours == theirs
    np.testing.assert_allclose(our_grids, their_grids, rtol=1e-6)
    scores = [sqnr(infer(model, data), infer(x, data)) for x in ("ours.onnx", "theirs.onnx")]
    assert scores[0] > scores[1] - 0.5


def test_a_tflite_with_no_signature(run, cnn):
    tree = flatbuffer.parse(cnn.read_bytes(), "")
    tree.signatureDefs = None
    cnn.write_bytes(flatbuffer.serialise(tree))
    output, _ = run(cnn, "--no-repair", data=random_samples(9, (1, 8, 8, 3)))
    assert activation_types(output) == {"int8"}
