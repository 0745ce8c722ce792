"""Models that a quantizer alone would silently break."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from onnx import TensorProto, helper

import calispan
from tests import models
from tests.deployed import constants, infer, sqnr, weight_types
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder
from tests.networks import Net

ONNX = Path("m.onnx")


def exceptions(outcome):
    return {row["name"]: row for row in json.loads(outcome.out)["exceptions"]}


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_scores_survive_beside_boxes(detector, run, samples, method):
    output, outcome = run(detector, "--json", method=method)
    assert abs(infer(output, samples) - infer(detector, samples))[..., 4:].max() < 0.05
    if (method, output.suffix) != ("auto", ".onnx"):  # There, selection leaves it in float anyway.
        assert list(exceptions(outcome)) == ["y"]
        assert "piece scores" in exceptions(outcome)["y"]["why"]
    assert weight_types(output) == ["int8", "int8"]
    assert ("warning: The output y is float32" in outcome.err) == (output.suffix == ".tflite")


def test_no_repair_writes_it_with_a_warning_and_compare_finds_the_part(detector, run, samples):
    output, outcome = run(detector, "--no-repair")
    assert "ruined: piece scores of y has 0.0 dB" in outcome.err and "piece scores" in outcome.out
    scores = calispan.compare(samples, detector, output).scores
    assert scores.sqnr_db > 40 and scores.ruined[0].part == "piece scores"


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_bias_beside_tiny_weights(net, run, samples, dtype):
    model = net.save(net.dense("x", "y", 4, gain=[1e-9, 1, 1, 1], bias=[1, 0, 0, 0]))
    output, outcome = run(model, "--json", "--dtype", dtype)
    assert abs(infer(output, samples)[..., 0] - 1).max() < 0.04
    assert not exceptions(outcome)


def with_resize(nodes, weights, *inputs):
    nodes = [("Conv", ["x", "w"], "c"), *nodes, ("Resize", ["c", "", *inputs], "y")]
    return models.onnx_model(
        ONNX, nodes, {"x": (1, 2, 10, 10)}, {"w": random_samples(2, (2, 1, 1)), **weights}
    )


def resized_by_scales():
    return with_resize(
        [("Concat", ["a", "b"], "scales", {"axis": 0})], {"a": [1, 1], "b": [2, 2]}, "scales"
    )


def resized_by_sizes():
    nodes = [
        ("Shape", ["c"], "shape"),
        ("Cast", ["shape"], "lengths", {"to": TensorProto.FLOAT}),
        ("Mul", ["lengths", "factors"], "grown"),
        ("Cast", ["grown"], "sizes", {"to": TensorProto.INT64}),
    ]
    return with_resize(nodes, {"factors": [1, 1, 2, 2]}, "", "sizes")


@pytest.mark.parametrize("build", [resized_by_scales, resized_by_sizes])
def test_shapes_and_scales_stay_exact(build, run):
    model, data = build(), random_samples(20, (1, 2, 10, 10))
    output, _ = run(model, "--no-repair", data=data)
    assert sqnr(infer(model, data), infer(output, data)) > 25


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_token_ids_that_pass_through_floats_stay_exact(suffix, run):
    table, weights = random_samples(1000, (4,)), random_samples(4, (4,))
    if suffix == ".onnx":
        nodes = [
            ("Concat", ["start", "x"], "tokens", {"axis": 0}),
            ("Cast", ["tokens"], "rows", {"to": TensorProto.INT64}),
            ("Gather", ["table", "rows"], "h"),
            ("MatMul", ["h", "w"], "y"),
        ]
        model = models.onnx_model(
            ONNX, nodes, {"x": (3,)}, {"start": [1], "table": table, "w": weights}
        )
    else:
        flat = ModelBuilder()
        joined = [flat.constant([1]), flat.input((3,))]
        tokens = flat.op("CONCATENATION", joined, (4,), schema.ConcatenationOptionsT())
        found = [flat.constant(table), flat.op("CAST", [tokens], dtype="int32")]
        rows = flat.op("GATHER", found, (4, 4), schema.GatherOptionsT())
        product = flat.op(
            "BATCH_MATMUL", [rows, flat.constant(weights)], options=schema.BatchMatMulOptionsT()
        )
        model = flat.save(Path("m.tflite"), [product])
    data = np.random.default_rng(0).integers(0, 1000, (40, 3)).astype("f4")
    output, _ = run(model, "--no-repair", data=data)
    assert sqnr(infer(model, data), infer(output, data)) > 25


@pytest.mark.parametrize(
    "first", [("Transpose", ["stored"], "w"), ("Cast", ["stored"], "w", {"to": 1})]
)
def test_onnx_weights_that_are_computed(first, run, samples):
    weights = {"stored": random_samples(16, (16,))}
    model = models.onnx_model(ONNX, [first, ("MatMul", ["x", "w"], "y")], {"x": (1, 16)}, weights)
    output, _ = run(model)
    assert weight_types(output) == ["int8"]
    assert any(x.shape == (16,) and x.dtype == "f4" for x in constants(output))  # The scales.
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


def test_tflite_weights_that_are_computed(run, samples):
    flat = ModelBuilder()
    x, stored = flat.input((1, 16)), flat.constant(random_samples(16, (16,)))
    weights = flat.op("TRANSPOSE", [stored, flat.constant([1, 0], "int32")])
    y = flat.op("FULLY_CONNECTED", [x, weights, -1], options=schema.FullyConnectedOptionsT())
    model = flat.save(Path("m.tflite"), [y])
    output, _ = run(model)
    assert weight_types(output) == ["int8"]
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


def test_tied_embeddings(run):
    nodes = [("Gather", ["w", "ids"], "h"), ("Gemm", ["h", "w"], "y", {"transB": 1})]
    model = models.onnx_model(ONNX, nodes, {"ids": (1,)}, {"w": random_samples(16, (8,))})
    data = np.arange(16).reshape(16, 1)
    output, _ = run(model, data=data)
    assert set(weight_types(output)) == {"int8"}
    assert sqnr(infer(model, data), infer(output, data)) > 25


def test_nothing_to_quantize_is_an_error_that_says_why(run, samples):
    weights, shape = {"w": random_samples(16, (16,))}, {"x": (1, 16)}
    doubles = models.onnx_model(ONNX, [("MatMul", ["x", "w"], "y")], shape, weights, "float64")
    assert "float64" in run(doubles, status=1)[1].err
    nodes = [("Einsum", ["x", "w"], "h", {"equation": "bi,io->bio"}), ("Relu", ["h"], "y")]
    assert "h (Einsum)" in run(models.onnx_model(ONNX, nodes, shape, weights), status=1)[1].err
    waves = models.chain(Path("m.tflite"), ["SIN", "COS"], (1, 16))
    assert "t1 (SIN), t2 (COS)" in run(waves, "--no-repair", status=1)[1].err


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_product_with_constant_weights_works_with_and_without_xnnpack(batch, run):
    flat, data = ModelBuilder(), random_samples(20, (2, 4, 16))
    inputs = [flat.input((2, 4, 16)), flat.constant(random_samples(1, (*batch, 16, 16))[0])]
    model = flat.save(
        Path("m.tflite"), [flat.op("BATCH_MATMUL", inputs, options=schema.BatchMatMulOptionsT())]
    )
    output, _ = run(model, data=data)
    assert weight_types(output) == ["int8"]
    for kernels in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert (
            sqnr(infer(model, data), infer(output, data, experimental_op_resolver_type=kernels))
            > 25
        )


@pytest.mark.parametrize(("kind", "constant"), [("Max", [0]), ("Pow", [2])])
def test_one_operator_does_not_stop_the_model(kind, constant, net, run, samples):
    model = net.save(net.op(kind, [net.dense("x", "h"), constant], "y"))
    output, outcome = run(model)
    assert weight_types(output) == ["int8"] and f"- y ({kind.lower()}" in outcome.out.lower()
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


@pytest.mark.thorough
def test_a_range_that_aborts_the_runtime_is_found(run):
    net = Net(".tflite")
    net.op("Add", [net.op("Mul", [net.dense("x", "h"), [-1]], "minus"), "h"], "zero")
    model = net.save(net.dense(net.op("Add", ["zero", "h"], "sum"), "y"))
    said = run(model, "--set", "zero=0,1e-9", status=1)[1].err.splitlines()[-1]
    assert "--set zero" in said and "crashes the runtime" in said


def test_a_correction_is_applied_or_refused_with_the_reason(net, run):
    model = net.save(net.op("Softmax", [net.dense("x", "logits", gain=0.3)], "y"))
    flags = ["--set", "y=0,0.5", "--set", "logits=-2,2"]
    if net.suffix == ".onnx":
        output, _ = run(model, *flags)
        assert np.float32(0.5 / 255) in [x.item() for x in constants(output) if not x.ndim]
    else:
        assert "y would have no effect, since SOFTMAX fixes" in run(model, *flags, status=1)[1].err
    flags += ["--keep-float", "y", "--io", "float32"]
    assert "stays in float" in run(model, *flags, status=1)[1].err


def test_one_bad_layer_is_found_and_the_preprocessing_is_not_blamed(net, run, samples):
    net.op("Add", [net.dense("x", "h"), np.full(16, 1000)], "culprit")
    model = net.save(net.dense(net.op("Sub", ["culprit", np.full(16, 1000)], "back"), "y"))
    output, outcome = run(model, "--json")
    assert set(exceptions(outcome)) == {"culprit", "back"} and "preprocessing" not in outcome.err
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


def test_a_poor_model_has_only_its_culprit_raised(net, run, samples):
    net.op("Add", [net.dense("x", "h"), np.full(16, 250)], "culprit")
    model = net.save(net.op("Sub", ["culprit", np.full(16, 250)], "y"))
    assert "it is poor" in run(model, "--no-repair")[1].err
    output, outcome = run(model)
    assert "culprit" in outcome.out and weight_types(output) == ["int8"]
    assert sqnr(infer(model, samples), infer(output, samples)) > 25


def test_a_failed_repair_writes_nothing(run):
    net = Net(".circle")
    model = net.save(net.dense("x", "y", 4, gain=[1e4, 1e-3, 1, 1]))
    assert "The cause is y (FULLY_CONNECTED)" in run(model, status=1)[1].err


def test_a_class_that_is_never_there_is_no_reason_for_repair(net, run):
    logits = net.dense("x", "logits", 4, bias=[0, 0, 0, -9])
    assert not exceptions(run(net.save(net.op("Sigmoid", [logits], "y")), "--json")[1])


def test_a_layer_whose_result_needs_floats_keeps_its_integer_weights(net, run, samples):
    model = net.save(net.dense("x", "y", 4, gain=[1e4, 1e-3, 1, 1]))
    output, outcome = run(model, "--json")
    assert exceptions(outcome)["y"]["precision"] == "dynamic"
    assert weight_types(output) == ["int8"]
    wanted, found = infer(model, samples), infer(output, samples)
    assert min(sqnr(wanted[..., i], found[..., i]) for i in range(4)) > 30


def test_an_output_that_is_no_tensor_is_passed_over(run, samples):
    nodes = [("MatMul", ["x", "w"], "y")]
    proto = onnx.load(
        models.onnx_model(ONNX, nodes, {"x": (1, 16)}, {"w": random_samples(16, (16,))})
    )
    proto.graph.node.append(helper.make_node("SplitToSequence", ["y"], ["parts"], axis=1))
    proto.graph.output.append(helper.make_tensor_sequence_value_info("parts", 1, None))
    onnx.save(proto, ONNX)
    assert sqnr(infer(ONNX, samples), infer(run(ONNX)[0], samples)) > 25


def random_network(suffix, seed):
    """Returns the model, and the slices of its output that are parts."""
    net, random = Net(suffix, seed=seed), np.random.default_rng(seed)

    def awkward(size=None):
        return 10 ** random.uniform(-3, 3, size)

    names = [net.dense("x", "t0", 8)]
    for step in range(1, random.integers(3, 8)):
        x, other, name = names[-1], str(random.choice(names)), f"t{step}"
        kind = str(
            random.choice(
                [
                    "dense",
                    "dense",
                    "Add",
                    "Sub",
                    "Mul",
                    "Div",
                    "Max",
                    "Relu",
                    "Sigmoid",
                    "Tanh",
                    "Abs",
                ]
            )
        )
        if kind == "dense":
            net.dense(x, name, 8, awkward(random.choice([1, 1, 8])), awkward() * random.integers(2))
        elif kind in ("Add", "Sub", "Mul", "Max"):
            net.op(kind, [x, other if random.integers(2) else awkward(random.choice([1, 8]))], name)
        else:
            net.op(kind, [x, awkward(8)] if kind == "Div" else [x], name)
        names.append(name)
    pieces = list(dict.fromkeys([names[-1], str(random.choice(names))]))
    output = net.concat(pieces, "y") if pieces[1:] else pieces[0]
    channels = [slice(i, i + 1) for i in range(8 * len(pieces))]
    return net.save(output), [
        slice(None),
        *(slice(8 * i, 8 * i + 8) for i in range(len(pieces))),
        *channels,
    ]


@pytest.mark.filterwarnings("ignore::calispan.CalispanWarning")
@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.thorough(but="onnx")
def test_random_graphs_end_as_working_models_or_clear_errors(suffix):
    assert sum(ends_well(suffix, seed) for seed in range(12)) >= 8


def ends_well(suffix, seed):
    """Whether a model was written."""
    (model, parts), data = random_network(suffix, seed), random_samples(64, (1, 16), seed)
    output, method = model.with_stem(f"q{seed}"), ["minmax", "auto"][seed % 3 == 0]
    try:
        result = calispan.quantize(data, model, output, method=method)
    except calispan.CalispanError as error:
        assert "no working model" in str(error) and not output.exists()
        return False
    wanted, found = (infer(path, data[list(result.scored_samples)]) for path in (model, output))
    assert np.isfinite(found).all()
    for part in parts:
        power = np.mean(wanted[..., part] ** 2) or np.mean(wanted**2)
        assert np.mean((wanted - found)[..., part] ** 2) <= power / 10**0.595
    return True
