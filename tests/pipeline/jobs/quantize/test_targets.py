"""A model for a target passes that target's own checker, or is refused with the operator's name."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import calispan
from calispan.tasks import checkers
from calispan.tasks.schemes import TARGET_NAMES
from calispan.tasks.targets import TARGETS, choose_target
from tests import models
from tests.deployed import constants, infer, sqnr, weight_types
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder, schema
from tests.networks import Net, with_outliers
from tests.toolchains import COMPILERS, accepted_by, need

SHAPE = (1, 4, 4, 4)
DATA = random_samples(32, SHAPE)
SUFFIXES = {target.name: f".{target.format}" for target in reversed(TARGETS)}


def flat_graph(path, random, codes):
    """A convolution before each of those operators, and one at the end."""
    flat = ModelBuilder()

    def conv(x):
        return flat.conv(x, random.normal(0, 0.2, (4, 3, 3, 4)), random.normal(0, 0.2, 4))

    x = flat.input(SHAPE, name="x")
    for code in codes:
        earlier, x = x, conv(x)
        more, options = {
            "ADD": ([earlier], None),
            "MUL": ([earlier], None),
            "MAXIMUM": ([earlier], None),
            "DIV": ([flat.constant(random.uniform(1, 2, (4, 1)))], None),
            "PRELU": ([flat.constant(random.uniform(0, 0.5, (1, 1, 4)))], None),
            "LEAKY_RELU": ([], schema.LeakyReluOptionsT(0.2)),
            "SOFTMAX": ([], schema.SoftmaxOptionsT(1)),
            "MAX_POOL_2D": ([], schema.Pool2DOptionsT(0, 1, 1, 2, 2)),
            "TRANSPOSE": ([flat.constant([0, 2, 1, 3], "int32")], None),
        }.get(code, ([], None))
        x = flat.op(code, [x, *more], options=options, name=f"{code.lower()}_{x}")
        x = flat.op("RELU", [x]) if code == "MAX_POOL_2D" else x
    return flat.save(path, [conv(x)])


def onnx_graph(path, random, codes):
    nodes, weights, x = [], {}, "x"
    for i, code in enumerate([*codes, None]):
        weights |= {f"w{i}": random.normal(0, 0.2, (4, 4, 3, 3)), f"b{i}": random.normal(0, 0.2, 4)}
        nodes.append(("Conv", [x, f"w{i}", f"b{i}"], f"conv{i}", {"pads": [1] * 4}))
        weights |= {f"m{i}": random.normal(0, 0.5, (4, 4))} if code == "MatMul" else {}
        more = {"Add": [x], "Mul": [x], "MatMul": [f"m{i}"]}.get(code, [])
        own = {"kernel_shape": [3, 3], "pads": [1] * 4} if code == "MaxPool" else {}
        nodes += [(code, [f"conv{i}", *more], x := f"made{i}", own)] if code else []
    return models.onnx_model(path, nodes, {"x": (None, *SHAPE[1:])}, weights)


FLAT = "ADD MUL MAXIMUM DIV PRELU LEAKY_RELU SOFTMAX MAX_POOL_2D TRANSPOSE RELU6 TANH LOGISTIC NEG"
ONNX = "Add Mul MatMul MaxPool Relu LeakyRelu Sigmoid Tanh Softmax HardSwish Neg Abs"


def random_graph(target, seed, codes=None):
    random, path = np.random.default_rng(seed), Path(f"m{SUFFIXES[target]}")
    is_onnx = path.suffix == ".onnx"
    every = (ONNX if is_onnx else FLAT).split()
    codes = codes or np.random.default_rng(0).permutation(every)[seed::3].tolist()
    return (onnx_graph if is_onnx else flat_graph)(path, random, codes)


def made(model, data=DATA, **options):
    output = model.with_stem("q")
    if options.get("target") == "onert":  # Its Python interface takes only floats.
        options["io"] = "float32"
    return output, calispan.quantize(data, model, output, overwrite=True, **options)


def in_toolchain(target, output, result):
    """Its outputs for `DATA`, as floats."""
    grids = {row["side"]: row for row in result.io}
    given = DATA
    if grid := grids.get("input"):
        limits = np.iinfo(grid["dtype"])
        given = (np.rint(DATA / grid["scale"]) + grid["zero_point"]).clip(limits.min, limits.max)
        given = given.astype(grid["dtype"])
    found, grid = accepted_by(target, output, given), grids.get("output")
    return (found.astype(float) - grid["zero_point"]) * grid["scale"] if grid else found


@pytest.mark.parametrize(
    ("target", "dtype", "seed"),
    [
        *(
            (x, None, i)
            for x in ("ethos-u", "tflite-micro", "onert", "openvino", "qnn")
            for i in range(3)
        ),
        *((x, "int16", i) for i, x in enumerate(("ethos-u", "tflite-micro", "qnn"))),
        ("onert", "int8", 0),
    ],
)
@pytest.mark.thorough(but="None-0")
def test_random_graphs_pass_the_real_checker(target, dtype, seed):
    need(target)
    model = random_graph(target, seed)
    output, result = made(model, target=target, dtype=dtype, method="minmax")
    assert result.check["how"] == ("compiled" if target in COMPILERS else "run")
    assert result.integer_multiply_adds == 1
    found = in_toolchain(target, output, result)
    if target not in COMPILERS:
        wanted = infer(random_graph("litert", seed) if target == "onert" else model, DATA)
        assert sqnr(wanted, found.reshape(wanted.shape)) > min(result.scores.sqnr_db - 1, 40)


@pytest.mark.parametrize(("target", "code"), [("ethos-u", "SIN"), ("qnn", "Softsign")])
def test_what_an_npu_lacks_is_refused_by_name(target, code):
    need(target)
    with pytest.raises(calispan.CalispanError, match=rf"\({code}\)"):
        made(random_graph(target, 0, [code]), target=target, method="minmax")


def test_a_kernel_that_no_table_knows_to_be_missing_is_found_and_left_in_float(monkeypatch):
    need("onert")
    monkeypatch.setattr("calispan.tasks.targets.target.Target.lacks", lambda *_: False)
    model = random_graph("onert", 0, ["TANH", "ADD"])
    output, result = made(model, target="onert", dtype="int8", method="minmax")
    (row,) = result.exceptions
    assert row["op_type"] == "TANH" and "onert rejects" in row["why"]
    assert len(in_toolchain("onert", output, result)) == len(DATA)


def test_onert_runs_a_model_with_integer_inputs_and_outputs():
    need("onert")
    result = calispan.quantize(DATA, random_graph("onert", 0, ["ADD"]), "q.circle", target="onert")
    assert [row["dtype"] for row in result.io] == ["uint8"] * 2 and not result.exceptions
    assert re.search(r"run by onert. It gives \d\d", result.check["summary"])


def test_the_summary_says_how_it_was_checked(run, monkeypatch):
    need("ethos-u")
    model, flags = random_graph("ethos-u", 0, ["ADD"]), {"data": DATA}
    assert re.search(
        r"compiled by Vela.*[\d,]+\s+cycles.*SRAM",
        run(model, "--target", "ethos-u", **flags)[1].out,
        re.S,
    )
    assert re.search(
        r"arena\s+takes\s+[\d,]+\s+bytes", run(model, "--target", "tflite-micro", **flags)[1].out
    )
    monkeypatch.setattr(checkers, "find_spec", lambda _: None)
    check = json.loads(run(model, "--target", "ethos-u", "--json", **flags)[1].out)["check"]
    assert check["how"] == "checked by rule" and "calispan[ethos-u]" in check["summary"]


@pytest.mark.parametrize(
    ("target", "fault"),
    [("ethos-u", "(SIN)"), ("tensorrt", "zero point is not 0"), ("one", "only uint8")],
)
def test_compare_checks_any_model(target, fault, cli):
    model = random_graph(target, 0, ["Relu" if target == "tensorrt" else "SIN"])
    output, _ = made(model, dtype="int8", method="minmax")
    np.save("x.npy", DATA)
    command = ["compare", "x.npy", "--model", model, "--quantized", output]
    cli(*command)
    assert fault in cli(*command, "--target", target, status=1).err


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_tensorrt_gets_symmetric_int8_and_float_biases(method):
    model = random_graph("tensorrt", 0, ["Relu", "MatMul", "Add"])
    output, result = made(model, target="tensorrt", method=method)
    graph = onnx.load(output).graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    zeros = [stored[x.input[2]] for x in graph.node if x.op_type.endswith("izeLinear")]
    assert zeros and all(x.dtype == np.int8 and not x.any() for x in zeros)
    assert not any(x.dtype == np.int32 for x in stored.values()) and not any(
        x.domain for x in graph.node
    )
    assert result.check["how"] == "checked by rule" and result.integer_multiply_adds == 1
    assert result.scores.sqnr_db > 20
    assert not calispan.compare(DATA, model, output, target="tensorrt").shortfalls


@pytest.mark.parametrize(
    ("dtype", "types", "least"), [(None, {"uint8", "int32"}, 22), ("int16", {"int16", "int64"}, 55)]
)
def test_a_circle_gets_ones_own_schemes(dtype, types, least):
    model = random_graph("one", 0, ["SOFTMAX", "ADD"])
    output, result = made(model, dtype=dtype, method="minmax")
    assert result.check["target"] == "one" and not result.exceptions
    assert {x.dtype.name for x in constants(output) if x.size > 2} == types
    assert calispan.compare(DATA, model, output, target="one").scores.sqnr_db > least


def pieces(path):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    return [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE")


@pytest.mark.parametrize("vnni", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_tflite_for_the_cpu_keeps_its_types_and_its_one_piece(vnni, seed, monkeypatch):
    monkeypatch.setattr("calispan.tasks.targets.has_int8_products", lambda: vnni)
    model = random_graph("litert", seed)
    output, result = made(model, target="cpu", method="minmax")
    assert not result.io and pieces(output) == pieces(model) == 1
    assert result.integer_multiply_adds == vnni and set(weight_types(output)) == {"int8"}
    assert sqnr(infer(model, DATA), infer(output, DATA)) > 20


def test_a_layer_too_small_to_repay_its_boundaries_keeps_floats_around_it():
    flat, random = ModelBuilder(), np.random.default_rng(0)
    x = flat.input((1, 4, 4, 16), name="x")
    for name, shape in {
        "large": (16, 3, 3, 16),
        "small": (1, 1, 1, 16),
        "y": (16, 3, 3, 16),
    }.items():
        weights = random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape) / shape[1] ** 2
        x = flat.conv(flat.op("ABS", [x]), weights, np.zeros(16), 1, name == "small", name=name)
    model = flat.save(Path("m.tflite"), [x])
    _, result = made(model, random_samples(32, (1, 4, 4, 16)), target="cpu", dtype="int8")
    assert {x["name"]: x["precision"] for x in result.exceptions} == {"small": "weights"}


@pytest.mark.parametrize("dtype", ["dynamic", "weights"])
def test_hybrid_schemes_need_no_ranges_and_are_tuned(net, samples, dtype):
    model = with_outliers(net)
    output, result = made(model, samples, dtype=dtype, save_recipe="r.json")
    assert weight_types(output) == ["int8"] and not result.io and not result.exceptions
    assert ("smoothing" in result.method) == (dtype == "dynamic")
    louder = 8 * random_samples(50, (1, 16), seed=1)
    assert sqnr(infer(model, louder), infer(output, louder)) > 30
    first = output.read_bytes()
    assert made(model, samples, recipe="r.json")[0].read_bytes() == first


def test_onnx_runtime_fuses_a_dynamic_layer_with_its_bias():
    import onnxruntime

    weights = {"w": random_samples(16, (16,)), "b": np.arange(16) / 9}
    model = models.onnx_model(
        Path("m.onnx"),
        [("MatMul", ["x", "w"], "h"), ("Add", ["h", "b"], "y")],
        {"x": (1, 3, 16)},
        weights,
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession(
        made(model, random_samples(40, (1, 3, 16)), dtype="dynamic")[0], options
    )
    assert [x.op_type for x in onnx.load("fused.onnx").graph.node] == ["DynamicQuantizeMatMul"]


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (".onnx", {"target": "ethos-u"}, "takes .tflite models.*cpu, openvino"),
        (".onnx", {"target": "npu"}, "cpu"),
        (".onnx", {"target": "tensorrt", "dtype": "int16"}, "has no.*int16"),
        (".tflite", {"target": "ethos-u", "keep_float": "y"}, "contradict"),
        (".tflite", {"target": "cpu", "io": "int8"}, "keeps its float inputs"),
        (".tflite", {"dtype": "dynamic", "integer_only": True}, "takes and gives floats"),
    ],
)
def test_a_request_that_the_target_cannot_meet(suffix, options, message, samples):
    net = Net(suffix)
    with pytest.raises(calispan.CalispanError, match=message):
        made(net.save(net.dense("x", "y")), samples, **options)


def test_samples_of_several_shapes_are_refused_where_shapes_are_fixed():
    weights = {"w": random_samples(4, (4,))}
    model = models.onnx_model(
        Path("m.onnx"), [("MatMul", ["x", "w"], "y")], {"x": (1, None, 4)}, weights
    )
    data = [random_samples(1, (2 + i % 2, 4), seed=i) for i in range(40)]
    with pytest.raises(calispan.CalispanError, match="needs fixed shapes, but the samples differ"):
        made(model, data, target="qnn")


def test_the_defaults_and_the_names():
    assert set(TARGET_NAMES) == {target.name for target in TARGETS}
    for suffix, name in {".onnx": "cpu", ".tflite": "litert", ".circle": "one"}.items():
        net = Net(suffix)
        assert choose_target(calispan.load_model(net.save(net.dense("x", "y")))).name == name
