"""Models that keep state, give whole numbers, or stand at the edge of a format."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from tests import models
from tests.control_flow import onnx_model
from tests.deployed import activation_types, infer, sqnr
from tests.helpers import entries, random_samples, refused, warned
from tests.model_builder import ModelBuilder
from tests.networks import Net

SAMPLES, UNSEEN = random_samples(64, (1, 16)), random_samples(64, (1, 16), seed=1)
W = random_samples(16, (16,), seed=2) / 4


def with_memory():
    """It adds most of its last result to each new one."""
    model = ModelBuilder()

    def handle():
        return model.op("VAR_HANDLE", [], (), schema.VarHandleOptionsT("", "sum"), "resource")

    frame = model.dense(model.input((1, 16)), W, np.zeros(16))
    model.node("CALL_ONCE", [], [], schema.CallOnceOptionsT(initSubgraphIndex=1))
    past = model.op("READ_VARIABLE", [variable := handle()], (1, 16))
    total = model.op("ADD", [frame, model.op("MUL", [past, model.constant([0.95])])], name="total")
    model.node("ASSIGN_VARIABLE", [variable, total], [])
    y = model.dense(total, W[:8], np.zeros(8))
    model.subgraph()
    model.node("ASSIGN_VARIABLE", [handle(), model.constant(np.zeros((1, 16)))], [])
    return model.save(Path("m.tflite"), [y])


def test_only_the_user_knows_whether_state_is_kept():
    model, samples = with_memory(), random_samples(200, (1, 16))
    with refused('state="stream" .* state="reset"'):
        calispan.quantize(samples, model, "q.tflite")
    found = calispan.quantize(samples, model, "q.tflite", state="stream")
    assert list(found.scored_samples) == list(range(200 - len(found.scored_samples), 200))
    assert sqnr(infer(model, UNSEEN), infer("q.tflite", UNSEEN)) > 22


@pytest.mark.parametrize("options", [{"chunk_size": 5}, {"workers": 1}])
def test_a_stream_is_recorded_in_order(options):
    runs = calispan.record(SAMPLES, model := with_memory(), state="stream", **options)
    np.testing.assert_allclose(runs.maxima[:, -1], infer(model, SAMPLES).max(axis=(1, 2)), 1e-5)


def test_a_class_that_leaves_as_a_float_stays_exact():
    text = """main (float[1, 16] x) => (float[1, 92] y) {
        h = MatMul(x, w)  best = ArgMax <axis = 1> (h)  found = Cast <to = 1> (best)
        one = Constant <value = float {1}> ()  numbered = Add(found, one)
        y = Concat <axis = 1> (h, numbered)
    }"""
    model = onnx_model("m.onnx", text, w=random_samples(16, (91,), 3))
    calispan.quantize(SAMPLES[:32], model, "q.onnx")
    wanted, found = (infer(x, UNSEEN)[:, 0, -1] for x in (model, "q.onnx"))
    assert (found == found.round()).all() and np.mean(found == wanted) > 0.85


def test_a_tflite_class_stays_exact():
    model = ModelBuilder()
    h = model.dense(model.input((1, 16)), random_samples(91, (16,), 3), np.zeros(91))
    options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
    best = model.op("ARG_MAX", [h, model.constant(1, "int32")], (1,), options, "int32")
    number = model.op("ADD", [model.op("CAST", [best]), model.constant([1])])
    path = model.save(Path("m.tflite"), [number, h])
    with warned("is float32, not int8, since it holds classes"):
        calispan.quantize(SAMPLES[:32], path, "q.tflite")
    wanted, found = (infer(x, UNSEEN) for x in (path, "q.tflite"))
    assert (found == found.round()).all() and np.mean(found == wanted) > 0.85


@pytest.mark.parametrize("given", [True, False])
def test_an_input_with_a_default_stays_an_input(given):
    nodes = [("MatMul", ["x", "w"], "h"), ("Mul", ["h", "gain"], "y")]
    inputs = {"x": (1, 16), "gain": (1,)}
    model = models.onnx_model(Path("m.onnx"), nodes, inputs, {"w": W, "gain": [1]})
    data = {"x": SAMPLES, "gain": np.linspace(1, 3, 64, dtype="f4")[:, None]}
    if not given:
        del data["gain"]
    calispan.quantize(data, model, "q.onnx")
    for more in [{}, *[{"gain": np.float32([2.5])}] * given]:
        wanted, found = (
            onnxruntime.InferenceSession(path).run(None, {"x": UNSEEN[0], **more})[0]
            for path in (model, "q.onnx")
        )
        assert sqnr(wanted, found) > 25
    assert len(entries(calispan.record(data, model))[0]) == 3 + given


def test_operator_set_21_loads_with_a_float_reshape_between_int8_layers():
    text = """main (float[1, 16] x) => (float[4, 4] y) {
        h = MatMul(x, w)  shape = Constant <value_ints = [4, 4]> ()  square = Reshape(h, shape)
        t = Tanh(square)  turned = Transpose(t)  y = MatMul(turned, v)
    }"""
    proto = onnx.load(onnx_model("m.onnx", text, w=W, v=W[:4, :4]))
    proto.opset_import[0].version, proto.ir_version = 21, 10
    onnx.save(proto, "m.onnx")
    options = {"method": "minmax", "keep_float": "Reshape", "repair": False}
    calispan.quantize(SAMPLES, "m.onnx", "q.onnx", **options)
    assert activation_types("q.onnx") == {"int8"}
    assert sqnr(infer("m.onnx", UNSEEN), infer("q.onnx", UNSEEN)) > 25


@pytest.mark.parametrize("opset", [13, 17])
def test_an_empty_axis_runs_as_in_the_float_model(opset):
    nodes = [("MatMul", ["x", "w"], "h"), ("Relu", ["h"], "r"), ("MatMul", ["r", "v"], "y")]
    weights = {"w": W, "v": W[:, :4]}
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": ("b", "t", 16)}, weights, opset=opset)
    calispan.quantize(random_samples(32, (1, 5, 16)), model, "q.onnx")
    for shape in ((1, 0), (0, 3), (0, 0)):
        assert infer("q.onnx", np.zeros((1, *shape, 16), "f4")).shape == (1, *shape, 4)


def operators(path):
    tree = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    return {names[x.builtinCode]: x.version for x in tree.operatorCodes}


def test_integer_only_leaves_no_float_between_uint8_ends_and_int16():
    net = Net(".tflite")
    model = net.save(net.dense("x", "y"))
    options = {"integer_only": True, "dtype": "int16", "io": "uint8", "method": "minmax"}
    calispan.quantize(SAMPLES, model, "q.tflite", **options)
    assert "float32" not in activation_types("q.tflite")
    assert sqnr(infer(model, UNSEEN), infer("q.tflite", UNSEEN)) > 25


@pytest.mark.parametrize(("dtype", "versions"), [("int8", (4, 2)), ("int16", (7, 3))])
def test_operators_have_the_versions_of_their_integer_kernels(dtype, versions):
    net = Net(".tflite")
    model = net.save(net.op("Tanh", [net.dense("x", "h")], "y"))
    calispan.quantize(SAMPLES, model, "q.tflite", dtype=dtype, method="minmax")
    found = operators("q.tflite")
    assert (found["FULLY_CONNECTED"], found["TANH"]) == versions


def test_a_uint8_logistic_has_the_grid_that_litert_wants():
    net = Net(".circle")
    model = net.save(net.op("Sigmoid", [net.dense("x", "h")], "y"), net.op("Softmax", ["h"], "p"))
    calispan.quantize(SAMPLES, model, "q.circle", dtype="uint8", method="minmax")
    content = Path("q.circle").read_bytes()
    tensors = schema.ModelT.InitFromPackedBuf(content).subgraphs[0].tensors
    assert [x.quantization.scale[0] for x in tensors if x.name == b"y"] == [1 / 256]


def test_a_converter_that_changes_the_function_is_noticed(monkeypatch):
    original = onnx.version_converter.convert_version

    def faulty(model, opset):
        converted = original(model, opset)
        next(x for x in converted.graph.node if x.op_type == "Tanh").op_type = "Sigmoid"
        return converted

    monkeypatch.setattr(onnx.version_converter, "convert_version", faulty)
    nodes = [("MatMul", ["x", "w"], "h"), ("Tanh", ["h"], "y")]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 16)}, {"w": W}, opset=10)
    with refused("m.onnx"):
        calispan.quantize(SAMPLES, model, "q.onnx")
    assert not Path("q.onnx").exists()


def test_a_stream_ends_with_its_file():
    Path("d").mkdir()
    for number, frames in enumerate(files := [SAMPLES[:5], SAMPLES[5:8], SAMPLES[8:14]]):
        np.save(f"d/{number}.npy", frames)
    model = with_memory()
    wanted = np.vstack([calispan.record(x, model, state="stream").maxima for x in files])
    assert np.array_equal(calispan.record("d", model, state="stream").maxima, wanted)
