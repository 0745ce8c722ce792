"""Models as exporters really write them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper
from PIL import Image

import calispan
from tests import models
from tests.deployed import infer, sqnr, weight_types
from tests.helpers import random_samples
from tests.model_builder import ModelBuilder
from tests.networks import ConvNet, Net

MS = {"domain": "com.microsoft"}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, shape[0] ** -0.5, shape).astype("f4")


def made(model, data, **options):
    output = model.with_stem("q")
    return output, calispan.quantize(data, model, output, overwrite=True, **options)


def operators(path):
    if path.suffix == ".onnx":
        return [node.op_type for node in onnx.load(path).graph.node]
    return [op["op_name"] for op in Interpreter(str(path))._get_ops_details()]


@pytest.mark.parametrize("suffix", [".tflite", ".circle", ".onnx"])
@pytest.mark.parametrize("integer_only", [False, True])
def test_an_output_that_is_also_read_inside(suffix, integer_only, samples):
    net = Net(suffix)
    features = net.op("Relu", [net.dense("x", "h")], "features")
    model = net.save(net.dense(features, "y", 8), features)
    output, result = made(model, samples, method="minmax", integer_only=integer_only)
    assert not result.exceptions and result.integer_multiply_adds == 1
    for i in range(2 * (suffix != ".circle")):
        assert sqnr(infer(model, samples, i), infer(output, samples, i)) > 30


@pytest.fixture(params=[".tflite", ".onnx"])
def unfolded(request):
    """A norm evens out channels that are a hundred times apart. A .tflite has it as two steps."""
    spread, net = np.geomspace(0.02, 2, 8), ConvNet(request.param)
    net.conv("x", "conv", 8, gain=spread)
    if request.param == ".onnx":
        net._weights |= {"one": np.ones(8), "zero": np.zeros(8), "variance": spread**2}
        net._nodes.append(
            ("BatchNormalization", ["conv", "one", "zero", "zero", "variance"], "norm")
        )
    flat = net._flat
    scaled = flat.op("MUL", [net._indices["conv"], flat.constant(1 / spread)], name="scaled")
    net._indices["norm"] = flat.op("ADD", [scaled, flat.constant(np.full(8, 0.1))], name="norm")
    net.channels["norm"] = 8
    model = net.save(net.conv(net.op("Relu", ["norm"], "relu"), "y"))
    return model, net.laid_out(random_samples(60, (1, 6, 6, 4)))


def test_a_norm_is_folded_first(unfolded):
    model, data = unfolded
    output, result = made(model, data, method="minmax")
    assert not result.exceptions and sqnr(infer(model, data), infer(output, data)) > 28
    assert not {"BatchNormalization", "MUL", "ADD", "RELU"}.intersection(operators(output))


def test_a_folded_model_is_still_known_by_its_own_names(unfolded):
    model, data = unfolded
    output, result = made(model, data, method="minmax", keep_float="conv", save_recipe="r.json")
    assert sorted(weight_types(output)) == ["float32", "int8"]
    own = {t.name: t.op_type for t in calispan.load_model(model).tensors}
    assert {"conv", "norm"} <= {row["name"] for row in result.exceptions}
    for row in (*result.exceptions, *result._account.tensors):
        assert own[row["name"]] == row["op_type"]
    recorded = calispan.estimate_ranges(calispan.record(data, model))
    assert {x: result.ranges[x] for x in own} == {
        x: pytest.approx(recorded[x], abs=1e-4) for x in own
    }
    first = output.read_bytes()
    assert made(model, data, recipe="r.json")[0].read_bytes() == first
    with pytest.raises(calispan.CalispanError, match="was folded"):
        made(model, data, recipe="r.json", corrections={"conv": (-9, 9)})


def test_a_tensor_whose_range_is_set_is_not_folded_away(unfolded):
    model, data = unfolded
    settings = {"method": "minmax", "repair": False, "save_recipe": "r.json"}
    with pytest.warns(calispan.CalispanWarning, match="written as it is"):
        output, _ = made(model, data, corrections={"conv": (-99, 99)}, **settings)
        first = output.read_bytes()
        assert made(model, data, recipe="r.json", repair=False)[0].read_bytes() == first
    assert {"BatchNormalization", "MUL"}.intersection(operators(output))


def test_a_kept_store_has_every_tensor_of_the_users_own_model(unfolded):
    model, data = unfolded
    made(model, data, method="minmax", runs="kept.zarr")
    kept, plain = calispan.read_runs("kept.zarr", model), calispan.record(data, model)
    assert kept.tensors == plain.tensors
    np.testing.assert_allclose(kept.maxima, plain.maxima, rtol=1e-5)


def test_lone_activations_leave_one_delegated_piece():
    net = ConvNet(".tflite")
    inner = net.conv(net.op("Relu", [net.conv("x", "a")], "first"), "b", depthwise=True)
    model = net.save(
        net.conv(net.op("Relu6", [net.op("Add", [inner, "first"], "sum")], "second"), "y")
    )
    interpreter = Interpreter(
        str(made(model, random_samples(40, (1, 6, 6, 4)), method="minmax")[0])
    )
    interpreter.allocate_tensors()
    assert [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE") == 1


def test_weights_inside_a_branch_leave_no_float_copy():
    def branch(name):
        stored = [numpy_helper.from_array(normal(128, 128, seed=len(name)), f"{name}.w")]
        result = helper.make_tensor_value_info(name, 1, (1, 128))
        return helper.make_graph(
            [helper.make_node("MatMul", ["x", f"{name}.w"], [name])], name, [], [result], stored
        )

    branches = {
        name: branch(name[: 1 + i]) for i, name in enumerate(("then_branch", "else_branch"))
    }
    nodes = [
        ("ReduceSum", ["x"], "sum"),
        ("Less", ["sum", "zero"], "which"),
        ("If", ["which"], "y", branches),
    ]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 128)}, {"zero": 0})
    _, result = made(model, random_samples(60, (1, 128)), method="minmax")
    assert result.integer_weights == 1 and result.size < 0.3 * result.float_size
    assert not result.size_note


def test_a_fused_transformer_is_unfused_and_quantized():
    nodes = [
        ("Attention", ["x", "qkv", "bias"], "a", {"num_heads": 2, **MS}),
        ("SkipLayerNormalization", ["a", "x", "gain"], "n", MS),
        ("FusedMatMul", ["n", "up"], "u", {"alpha": 0.5, "transB": 1, **MS}),
        ("Einsum", ["u", "down"], "y", {"equation": "bsi,io->bso"}),
    ]
    weights = {"qkv": normal(32, 96), "bias": normal(96), "gain": np.ones(32)}
    weights |= {"up": normal(64, 32), "down": normal(64, 32, seed=1)}
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 8, 32)}, weights)
    output, result = made(model, data := random_samples(40, (1, 8, 32)))
    assert weight_types(output) == ["int8"] * 5 and not result.exceptions
    layers, attention = 8 * 32 * (96 + 64 + 64), 2 * 8 * 8 * 32
    assert result.integer_multiply_adds == pytest.approx(layers / (layers + attention))
    assert sqnr(infer(model, data), infer(output, data)) > 28
    output, result = made(model, data, method="minmax", keep_float="Attention")
    assert weight_types(output) == ["float32"] * 3 + ["int8"] * 2
    assert [
        (x["name"], x["op_type"]) for x in result.exceptions if x["why"] == "it was asked for"
    ] == [("a", "Attention")]


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_weights_that_stay_in_float_are_named_and_counted(method, cli):
    nodes = [("MatMul", ["x", "w"], "h"), ("Einsum", ["h", "v"], "y", {"equation": "bsi,sio->bso"})]
    weights = {"w": normal(32, 32), "v": normal(3, 32, 32)}
    models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 3, 32)}, weights)
    np.save("x.npy", random_samples(40, (1, 3, 32)))
    command = ["quantize", "x.npy", "--model", "m.onnx", "-o", "q.onnx", "--method", method]
    found = json.loads(cli(*command, "--json").out)
    (row,) = found["exceptions"]
    assert (row["name"], row["op_type"], row["precision"]) == ("y", "Einsum", "float32")
    assert "no integer form" in row["why"] and found["integer_weights"] == 0.25
    assert found["integer_multiply_adds"] <= 0.5
    assert "75% of the weights stay in float" in cli(*command, "--overwrite").out


@pytest.mark.parametrize("offset", [0, -20000])
def test_large_values_are_no_mask(net, samples, offset):
    model = net.save(net.dense(net.op("Relu", [net.dense("x", "h", gain=1 / 5000)], "r"), "y"))
    data = np.round(5000 * samples) + offset
    output, result = made(model, data, method="minmax")
    assert not result.exceptions and weight_types(output) == ["int8"] * 2
    assert len(result.io) == 2 * (model.suffix == ".tflite")
    assert sqnr(infer(model, data), infer(output, data)) > 25


def test_a_large_factor_is_no_mask(net, samples):
    scaled = net.op("Mul", ["x", np.full(16, -32768)], "scaled")
    _, result = made(net.save(net.dense(scaled, "y", gain=1 / 32768)), samples, method="minmax")
    assert not result.exceptions


def losing_a_maximum(suffix, form, value):
    """Between two layers, some values give way to `value`, and the largest of each row is taken."""
    first, second, kept = normal(16, 16), normal(16, 8), np.arange(4).reshape(1, 4, 1) < 3
    filler = {"add": np.where(kept, 0, value), "concat": np.full((1, 1, 16), value)}.get(
        form, value
    )
    if suffix == ".onnx":
        middle = {
            "add": [("Add", ["h", "filler"], "masked")],
            "concat": [("Concat", ["h", "filler"], "masked", {"axis": 1})],
            "select": [
                ("Cast", ["flags"], "kept", {"to": 9}),
                ("Where", ["kept", "h", "filler"], "masked"),
            ],
            "floor": [("Max", ["h", "filler"], "masked")],
        }[form]
        last = [
            ("ReduceMax", ["masked"], "best", {"axes": [1], "keepdims": 0}),
            ("MatMul", ["best", "v"], "y"),
        ]
        weights = {"w": first, "v": second, "filler": filler, "flags": kept}
        return models.onnx_model(
            Path("m.onnx"),
            [("MatMul", ["x", "w"], "h"), *middle, *last],
            {"x": (1, 4, 16)},
            weights,
        )
    flat = ModelBuilder()
    given = [flat.input((1, 4, 16), name="x"), flat.constant(first.T), flat.constant(np.zeros(16))]
    h = flat.op("FULLY_CONNECTED", given, options=schema.FullyConnectedOptionsT(keepNumDims=True))
    pair = [h, flat.constant(filler)]
    if form == "select":
        masked = flat.op("SELECT_V2", [flat.constant(kept, "bool"), *pair], (1, 4, 16))
    elif form == "concat":
        masked = flat.op("CONCATENATION", pair, (1, 5, 16), schema.ConcatenationOptionsT(axis=1))
    else:
        masked = flat.op("ADD" if form == "add" else "MAXIMUM", pair)
    best = flat.op(
        "REDUCE_MAX", [masked, flat.constant([1], "int32")], (1, 16), schema.ReducerOptionsT()
    )
    return flat.save(Path("m.tflite"), [flat.dense(best, second.T, np.zeros(8), "y")])


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
@pytest.mark.parametrize("form", ["add", "concat", "select", "floor"])
@pytest.mark.parametrize("value", [-200, -1e4])
def test_a_constant_that_only_has_to_lose_a_maximum(suffix, form, value):
    model, data = losing_a_maximum(suffix, form, value), random_samples(60, (1, 4, 16))
    output, result = made(model, data, method="minmax")
    assert result.integer_multiply_adds == 1
    assert all("no integer" in row["why"] for row in result.exceptions)
    assert sqnr(infer(model, data), infer(output, data)) > 25


def in_fours(suffix, mixing=False):
    weights = normal(16, 8)
    if suffix == ".onnx":
        nodes = [("MatMul", ["x", "w"], "y"), *[("Softmax", ["y"], "z", {"axis": 0})] * mixing]
        return models.onnx_model(Path("m.onnx"), nodes, {"x": (4, 16)}, {"w": weights}), weights
    flat = ModelBuilder()
    given = [flat.input((4, 16), name="x"), flat.constant(weights.T), flat.constant(np.zeros(8))]
    y = flat.op("FULLY_CONNECTED", given, (4, 8), schema.FullyConnectedOptionsT())
    return flat.save(Path("m.tflite"), [y]), weights


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_rows_are_grouped_for_a_fixed_batch(suffix):
    (model, weights), rows = in_fours(suffix), random_samples(162, (16,))
    batches = np.concatenate([rows, rows[:2]]).reshape(-1, 4, 16)
    runs = calispan.record(rows, model, chunk_size=5)
    np.testing.assert_array_equal(runs.maxima, calispan.record(batches, model).maxima)
    output, result = made(model, rows, labels=(rows @ weights).argmax(axis=1))
    assert sqnr(infer(model, batches), infer(output, batches)) > 30
    assert result.scores.metric.float_model == 1 and result.scores.metric.quantized > 0.85


def test_images_are_grouped_too():
    Path("images").mkdir()
    for shade in range(5):
        Image.new("RGB", (4, 4), (shade,) * 3).save(f"images/{shade}.png")
    model = models.chain(Path("m.tflite"), ["NEG"], (2, 4, 4, 3))
    data = calispan.open_dataset(
        "images", model, preprocessing=calispan.Preprocessing(mean=0, std=1)
    )
    assert calispan.record(data, model).maxima[:, 0].tolist() == [1, 3, 4]


def test_a_first_axis_that_is_no_batch_is_not_filled_with_samples():
    with pytest.raises(calispan.CalispanError, match=r"shape \(16,\).*expects \(4, 16\)"):
        calispan.record(random_samples(40, (16,)), in_fours(".onnx", mixing=True)[0])


OLD_FORMS = [
    (18, ("GroupNormalization", ["h", "gain", "gain"], "y", {"num_groups": 2})),
    *(
        (
            11,
            (
                "Resize",
                ["h", "none", "scales"],
                "y",
                {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": mode},
            ),
        )
        for mode in ("floor", "round_prefer_floor", "ceil")
    ),
    (12, ("LayerNormalization", ["h", "six"], "y")),
]


@pytest.mark.parametrize(("opset", "node"), OLD_FORMS)
def test_an_operator_that_the_converter_refuses(opset, node):
    weights = {
        "w": normal(4, 3, 1, 1),
        "gain": [1, 2],
        "none": [],
        "scales": [1, 1, 1.5, 2.5],
        "six": np.ones(6),
    }
    weights = {name: x for name, x in weights.items() if name in ("w", *node[1])}
    model = models.onnx_model(
        Path("m.onnx"), [("Conv", ["x", "w"], "h"), node], {"x": (1, 3, 6, 6)}, weights, opset=opset
    )
    output, result = made(
        model, data := random_samples(40, (1, 3, 6, 6)), method="minmax", dtype="int16"
    )
    assert result.integer_multiply_adds == 1
    assert sqnr(infer(model, data), infer(output, data)) > 35
