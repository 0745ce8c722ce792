"""Control flow, signatures and .circle, from data to a model that its own runtime runs."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from circle_schema.v0_10 import circle

import calispan
from tests import control_flow, models
from tests.control_flow import CASES, SHAPE, V
from tests.deployed import infer, sqnr, weight_types
from tests.helpers import random_samples, refused, warned
from tests.model_builder import ModelBuilder
from tests.references import run_onert

SAMPLES = random_samples(48, SHAPE)


def typical_sqnr(wanted, found):
    """A sample near the threshold may take the other branch."""
    return np.median(list(map(sqnr, wanted, found)))


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("circle")])
@pytest.mark.filterwarnings("ignore:The model is poor")
def test_layers_inside_become_int8(name):
    model, steps = CASES[name](name)
    result = calispan.quantize(SAMPLES, model, output := f"q{model.suffix}")
    assert set(weight_types(output)) == {"int8"} and result.integer_multiply_adds == 1
    unseen = random_samples(20, SHAPE, seed=1)
    assert typical_sqnr([steps(x)["y"][0] for x in unseen], infer(output, unseen)) > 22
    if model.suffix == ".onnx":
        onnx.checker.check_model(output, full_check=True)


@pytest.mark.parametrize("name", ["branch.tflite", "branch.onnx"])
def test_a_branch_that_no_sample_took_stays_in_float(name):
    model, _ = CASES[name](name)
    with warned("no sample entered subgraph 2 .*It stays in float"):
        result = calispan.quantize(
            abs(SAMPLES), model, output := f"q{model.suffix}", method="minmax"
        )
    assert sorted(weight_types(output)) == ["float32", "int8"]
    assert {row["name"]: row["why"] for row in result.exceptions}["other"].startswith("no sample")


def test_each_signature_is_calibrated_with_its_own_data(cli):
    model, short = control_flow.two_signatures("m.tflite"), SAMPLES[..., :4] * 50
    np.save("a.npy", SAMPLES)
    np.save("b.npy", short)
    flags = ["--model", model, "--signature-data", "decode=b.npy", "--runs", "kept.zarr"]
    cli("quantize", "a.npy", *flags, "--io", "float32", "-o", "q.tflite")
    for name, x, wanted in [("encode", SAMPLES, SAMPLES), ("decode", short, np.tile(short, 2))]:
        run = Interpreter("q.tflite").get_signature_runner(name)
        found = np.array([run(x=each)["y"] for each in x])
        assert typical_sqnr(wanted @ V.T, found) > 25
        score = calispan.compare(x, model, "q.tflite", signature=name).scores.sqnr_db
        assert score == pytest.approx(sqnr(wanted @ V.T, found), abs=0.1)
    assert calispan.read_runs("kept.zarr", model).observed.any(axis=0).all()
    both = {"encode": SAMPLES, "decode": short}
    result = calispan.quantize(both, model, "p.tflite", method="minmax")
    assert len(result.scores.outputs) == 2 and len(result.io) == 4
    with refused("given data twice"):
        calispan.quantize({"": SAMPLES, **both}, model, "twice.tflite")
    assert "NAME=DATA" in cli("quantize", *flags[:3], "b.npy", "-o", "x.tflite", status=2).err


def circle_tree(path):
    assert Path(path).read_bytes()[4:8] == b"CIR0"
    return circle.Model.ModelT.InitFromPackedBuf(Path(path).read_bytes())


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_onert_runs_a_quantized_circle(dtype):
    model, samples = models.small_cnn(Path("m.circle")), random_samples(40, (1, 8, 8, 3))
    lacking = ["FULLY_CONNECTED", "MEAN"] * (dtype == "int8")
    result = calispan.quantize(
        samples, model, "q.circle", dtype=dtype, io="float32", keep_float=lacking
    )
    wanted, found = (
        np.array(run_onert(x, samples[:8], dump=False)[0]) for x in (model, "q.circle")
    )
    assert sqnr(wanted, found) > 25 and result.scores.sqnr_db > 25


def test_uint8_has_ones_arithmetic():
    model = ModelBuilder()
    y = model.softmax(model.dense(model.input(SHAPE, name="x"), V, V[0], name="h"), name="y")
    path = model.save(Path("m.circle"), [y])
    calispan.quantize(SAMPLES, path, "q.circle", dtype="uint8", method="minmax")
    tree = circle_tree("q.circle")
    tensors, (layer, softmax) = tree.subgraphs[0].tensors, tree.subgraphs[0].operators
    x, weights, bias, h, y = (tensors[i] for i in (*layer.inputs, *layer.outputs, *softmax.outputs))
    for tensor, values in [
        (x, SAMPLES),
        (weights, V),
        (h, SAMPLES @ V.T + V[0]),
        (y, np.array([0, 1])),
    ]:
        scale = np.ptp(values) / 255
        assert tensor.type == circle.TensorType.TensorType.UINT8
        assert list(tensor.quantization.scale) == [pytest.approx(scale)]
        assert list(tensor.quantization.zeroPoint) == [round(-values.min() / scale)]
    step = weights.quantization.scale[0]
    stored = tree.buffers[weights.buffer].data.reshape(8, 8) - weights.quantization.zeroPoint
    assert abs(stored * step - V).max() <= step * 0.501
    wanted = np.rint(V[0] / (step * x.quantization.scale[0]))
    assert tree.buffers[bias.buffer].data.view(np.int32) == pytest.approx(wanted, abs=1)
    with refused("is only for .circle"):
        calispan.quantize(SAMPLES, control_flow.branch("m.tflite")[0], "q.tflite", dtype="uint8")


def test_circles_own_operators_keep_their_identity(cli):
    model, options = ModelBuilder(), circle.RmsNormOptions.RmsNormOptionsT()
    options.epsilon = 0.25
    normal = model.op(-6, [model.input(SHAPE), model.constant(V[0])], options=options)
    np.save("x.npy", SAMPLES)
    path = model.save(Path("m.circle"), [model.dense(normal, V, V[1])])
    done = cli("quantize", "x.npy", "--model", path, "--method", "minmax", "-o", "q.circle")
    assert "RMS_NORM" in done.out
    tree = circle_tree("q.circle")
    codes = [code.deprecatedBuiltinCode for code in tree.operatorCodes]
    (norm,) = (x for x in tree.subgraphs[0].operators if codes[x.opcodeIndex] == -6)
    assert norm.builtinOptions.epsilon == 0.25
    assert calispan.compare(SAMPLES, path, "q.circle").scores.sqnr_db > 25
