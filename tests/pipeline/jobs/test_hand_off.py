"""The recipes in docs/ranges.md, on models that the quantizers would otherwise get wrong."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import calispan
from tests import models
from tests.deployed import infer, sqnr
from tests.helpers import FLT_MAX, ROOT, random_samples, refused
from tests.model_builder import ModelBuilder

PAGE = (ROOT / "docs/ranges.md").read_text()


def follow_the_manual(model, samples, cli, ready=True, changes=()):
    """Returns the float model's outputs, and the quantized one's."""
    to = "onnxruntime" if model.suffix == ".onnx" else "ai-edge-quantizer"
    np.save("data.npy", samples)
    cli("record", "data.npy", "--model", model, "-o", "runs.zarr")
    flags = ["--float-model", f"ready{model.suffix}"] if ready else []
    cli("ranges", "runs.zarr", "--model", model, "--to", to, "-o", "ranges.json", *flags)
    (code,) = [x for x in re.findall(r"```py\w*\n(.*?)```", PAGE, re.S) if model.suffix in x]
    for old, new in {**dict(changes), **({} if ready else {"ready.": f"{model.stem}."})}.items():
        assert old in code
        code = code.replace(old, new)
    exec(code, {})
    return infer(model, samples), infer(model.with_stem("handed"), samples)


def float16_convolution(bias_too):
    model = ModelBuilder()
    x, kernel = model.input((1, 2, 2, 4)), model.constant(random_samples(4, (1, 1, 4)), "float16")
    kernel, bias = model.op("DEQUANTIZE", [kernel]), model.constant([1, 2, 3, 4], "float16")
    bias = model.op("DEQUANTIZE", [bias])
    y = model.conv(x, kernel, np.zeros(4))
    if bias_too:
        model.graph.operators[-1].inputs[2] = bias
    return model.save(Path("m.tflite"), [y])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("bias_too", "ready"), [(True, True), (False, False)])
def test_float16_weights(bias_too, ready, cli):
    samples = random_samples(20, (1, 2, 2, 4))
    assert sqnr(*follow_the_manual(float16_convolution(bias_too), samples, cli, ready)) > 25


def test_a_float16_bias_points_to_the_prepared_model():
    model = float16_convolution(bias_too=True)
    ranges = calispan.estimate_ranges(calispan.record(random_samples(3, (1, 2, 2, 4)), model))
    with refused("float_model=FILE"):
        calispan.export_ranges(ranges, "ranges.json", model, to="ai-edge-quantizer")


@pytest.mark.parametrize("ready", [False, True])
@pytest.mark.parametrize("fill", [-FLT_MAX, -1e9])
@pytest.mark.parametrize("added", [False, True])
def test_an_attention_mask(fill, added, ready, cli):
    constant = {"value": onnx.numpy_helper.from_array(np.array(fill, "f4"))}
    nodes = [("MatMul", ["x", "w"], "scores"), ("Constant", [], "fill", constant)]
    if added:
        nodes += [("Mul", ["hidden", "fill"], "mask"), ("Add", ["scores", "mask"], "masked")]
    else:
        nodes += [("Cast", ["hidden"], "padding", {"to": onnx.TensorProto.BOOL})]
        nodes += [("Where", ["padding", "fill", "scores"], "masked")]
    weights = {"w": random_samples(8, (8,)) / 3, "hidden": np.arange(8) >= 6}
    nodes += [("Softmax", ["masked"], "y")]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 8)}, weights)
    wanted, found = follow_the_manual(model, random_samples(20, (1, 8)), cli, ready)
    assert not found[..., 6:].any() and sqnr(wanted, found) > 20


@pytest.mark.parametrize(("dtype", "ready"), [("16", False), ("16", True), ("8", True)])
def test_an_old_operator_set(dtype, ready, cli):
    nodes = [("MatMul", ["x", "w"], "scores"), ("Softmax", ["scores"], "y", {"axis": 1})]
    weights = {"w": random_samples(8, (8,)) / 3}
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 2, 8)}, weights, opset=11)
    changes = {"Type.QInt8": f"Type.QInt{dtype}"}
    assert sqnr(*follow_the_manual(model, random_samples(20, (1, 2, 8)), cli, ready, changes)) > 25
