"""Models as people store them give the ranges of the plain float model, and can be quantized."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import calispan
from tests.control_flow import SHAPE, V, onnx_model
from tests.deployed import infer, sqnr, weight_types
from tests.helpers import random_samples, refused
from tests.model_builder import ModelBuilder

SAMPLES = random_samples(20, SHAPE)
STEPS = np.where(abs(V) > 0.15, np.rint(V * 100).clip(-127, 127), 0)
WEIGHTS = (STEPS / 100).astype(np.float32)
ONE_LAYER = "main (float[1, 8] x) => (float[1, 8] y{}) {{ {} y = MatMul(x, w) {} }}"


def sparse(model):
    rows, columns = WEIGHTS.nonzero()
    index = model.constant(WEIGHTS[rows, columns])
    level = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR)
    level.arraySegmentsType = level.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    level.arraySegments = schema.Int32VectorT(np.searchsorted(rows, range(9)).tolist())
    level.arrayIndices = schema.Int32VectorT(columns.tolist())
    tensor, levels = model.graph.tensors[index], [schema.DimensionMetadataT(denseSize=8), level]
    tensor.shape, tensor.sparsity = [8, 8], schema.SparsityParametersT([0, 1], None, levels)
    return index


def densified(model):
    return model.op("DENSIFY", [sparse(model)])


def integer(model):
    return model.scale(model.constant(STEPS, "int8"), [0.01] * 8)


def external(model):
    Path("weights.bin").write_bytes(bytes(16) + WEIGHTS.tobytes())
    model.model.externalBufferGroups = [schema.ExternalBufferGroupT(x) for x in ("", "weights.bin")]
    model.model.externalBuffers = [schema.ExternalBufferT(7, 1, 16, WEIGHTS.nbytes)]
    index = model.tensor(WEIGHTS.shape)
    model.graph.tensors[index].externalBuffer = 7
    return index


def tflite(weights):
    model = ModelBuilder()
    inputs = [model.input(SHAPE), weights(model), -1]
    y = model.op("FULLY_CONNECTED", inputs, SHAPE, schema.FullyConnectedOptionsT(), name="y")
    return model.save(Path("m.tflite"), [y])


def fake_quantized():
    pair = "q = QuantizeLinear(stored, scale, zero) w = DequantizeLinear(q, scale, zero)"
    constants = {"stored": WEIGHTS.T, "scale": np.float32(0.01), "zero": np.int8(0)}
    return onnx_model("m.onnx", ONE_LAYER.format("", pair, ""), **constants)


def linked():
    proto = onnx.load(onnx_model("m.onnx", ONE_LAYER.format("", "", ""), w=WEIGHTS.T))
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    onnx.save(proto, "blobs/a", save_as_external_data=True, location="m.data", size_threshold=0)
    Path("blobs/m.data").rename("blobs/b")
    Path("snapshot/m.onnx").symlink_to("../blobs/a")
    Path("snapshot/m.data").symlink_to("../blobs/b")
    return Path("snapshot/m.onnx")


def old_operator_set():
    text = "main (float[1, 8] x, float[8, 8] w, float[8] b) => (float[1, 8] y) {"
    text += "h = MatMul(x, w) y = Add <broadcast = 1> (h, b) }"
    return onnx_model("m.onnx", text, 6, w=WEIGHTS.T, b=np.zeros(8, "f4"))


def with_sequence():
    text = ONE_LAYER.format(", seq(float) parts", "", "parts = SplitToSequence <axis = 1> (y)")
    return onnx_model("m.onnx", text, w=WEIGHTS.T)


def with_map():
    zipped = f"named = ai.onnx.ml.ZipMap <classlabels_int64s = {list(range(8))}> (y)"
    text = ONE_LAYER.format(", seq(map(int64, float)) named", "", zipped)
    return onnx_model("m.onnx", text, w=WEIGHTS.T)


@pytest.mark.parametrize(
    "build",
    [
        sparse,
        densified,
        integer,
        external,
        fake_quantized,
        linked,
        old_operator_set,
        with_sequence,
        with_map,
    ],
)
def test_it_has_the_plain_models_ranges_and_is_quantized(build):
    model = tflite(build) if build.__code__.co_argcount else build()
    wanted, runs = SAMPLES @ WEIGHTS.T, calispan.record(SAMPLES, model).select("y")
    np.testing.assert_allclose(runs.maxima, wanted.max(axis=2), atol=1e-5)
    result = calispan.quantize(SAMPLES, model, output := f"q{model.suffix}", method="minmax")
    assert weight_types(output) == ["int8"] and sqnr(wanted, infer(output, SAMPLES)) > 25
    assert result.scores.top1 > 0.8
    assert calispan.compare(SAMPLES, model, output).scores.sqnr_db > 25
    if model.suffix == ".onnx":
        onnx.checker.check_model(output)


def test_an_old_operator_set_keeps_its_own_keys():
    runs = calispan.record(SAMPLES, old_operator_set())
    assert list(map(str, runs.tensors)) == ["input_0 (x)", "op_0 (h)", "op_1 (y)"]


def test_an_lstm_gets_int8_weights_and_a_gru_is_named():
    text = """main (float[5, 1, 8] x) => (float[2, 1, 6] y, float[1, 1, 6] z) {
        steps, y = LSTM <hidden_size = 6, direction = "bidirectional"> (x, w, r)
        others, z = GRU <hidden_size = 6> (x, u, v) }"""
    shapes = {"w": (2, 24, 8), "r": (2, 24, 6), "u": (1, 18, 8), "v": (1, 18, 6)}
    weights = {name: random_samples(1, shape)[0] / 3 for name, shape in shapes.items()}
    model, samples = onnx_model("m.onnx", text, **weights), random_samples(32, (5, 1, 8))
    result = calispan.quantize(samples, model, "q.onnx")
    assert weight_types("q.onnx")[-2:] == ["int8", "int8"]
    assert [row["op_type"] for row in result.exceptions] == ["GRU"]
    assert sqnr(infer(model, samples), infer("q.onnx", samples)) > 28
    with refused("LSTM.*takes and gives floats"):
        calispan.quantize(samples, model, "i.onnx", integer_only=True, method="minmax")


def test_a_tflite_rnn_gets_int8_weights():
    model = ModelBuilder()
    inputs = [model.input((1, 5, 8)), *map(model.constant, (V, V.T / 2, V[0])), model.tensor(SHAPE)]
    model.graph.tensors[-1].isVariable = True
    options = schema.SequenceRNNOptionsT(False, schema.ActivationFunctionType.TANH)
    y = model.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, options=options)
    path, samples = model.save(Path("m.tflite"), [y]), random_samples(8, (1, 5, 8))
    calispan.quantize(samples, path, "q.tflite", method="minmax", state="reset")
    assert weight_types("q.tflite") == ["int8", "int8"]
    assert sqnr(infer(path, samples[:1]), infer("q.tflite", samples[:1])) > 25


def test_embedding_ranges_drops_a_stale_scale():
    model = ModelBuilder()
    path = model.save(Path("m.tflite"), [model.scale(model.op("NEG", [model.input(SHAPE)]), [9])])
    ranges = calispan.estimate_ranges(calispan.record(SAMPLES, path))
    calispan.export_ranges(ranges, "e.tflite", to="model", model=path)
    tree = schema.ModelT.InitFromPackedBuf(Path("e.tflite").read_bytes())
    found = tree.subgraphs[0].tensors[1].quantization
    assert (found.scale, found.zeroPoint, *found.max) == (None, None, -SAMPLES.min())
