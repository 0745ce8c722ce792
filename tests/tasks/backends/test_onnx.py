from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import calispan
from tests import models
from tests.helpers import entries, random_samples, refused, write_dataset


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-2)])
def test_no_tensor_is_hidden_or_changed(dtype, tolerance, tmp_path):
    model, samples = models.onnx_cnn(tmp_path / "m.onnx", dtype), random_samples(2, (1, 3, 8, 8))
    runs = calispan.record(samples, model)
    names = [tensor.name for tensor in runs.tensors]
    assert names == ["x", "conv", "norm", "relu", "pool", "flat", "y"]
    expected = ReferenceEvaluator(str(model)).run(names, {"x": samples[1].astype(dtype)})
    np.testing.assert_allclose(runs.minima[1], [x.min() for x in expected], atol=tolerance)
    np.testing.assert_allclose(runs.maxima[1], [x.max() for x in expected], atol=tolerance)
    assert (runs.maxima == runs.maxima.astype(dtype)).all()
    for (_, found), wanted in zip(calispan.dump(samples, model, sample=1), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=tolerance, strict=True)


def test_integer_inputs_of_varying_length_and_several_outputs(tmp_path):
    nodes = [("Gather", ["table", "ids"], "rows"), ("Split", ["rows"], "a b", {"axis": 2})]
    table = np.arange(10).reshape(5, 2)
    model = models.onnx_model(tmp_path / "m.onnx", nodes, {"ids": (1, "n")}, {"table": table})
    runs = calispan.record(write_dataset("x.h5", [np.array([[1]]), np.array([[0, 4, 2]])]), model)
    assert entries(runs)[1] == {"op_0": (0, 9), "op_1": (0, 8), "op_1:1": (1, 9)}
    with refused("failed on sample 0"):
        calispan.record(np.array([[9]]), model)


def test_operators_that_only_onnx_runtime_knows(tmp_path):
    nodes = [
        ("Gelu", ["x"], "g", {"domain": "com.microsoft"}),
        ("Neg", ["g"], "n"),
        ("Neg", ["n"], "y"),
    ]
    model = models.onnx_model(tmp_path / "m.onnx", nodes, {"x": (1,)})
    assert calispan.record(np.array([[20.0]]), model).maxima.tolist() == [[20, 20, -20, 20]]


def test_external_weights_load_from_another_folder(tmp_path):
    Path("far").mkdir()
    saving = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    model, samples = models.onnx_cnn(Path("far/m.onnx"), **saving), random_samples(3, (1, 3, 8, 8))
    inline = calispan.record(samples, models.onnx_cnn(tmp_path / "inline.onnx"))
    assert entries(calispan.record(samples, model, scheduler="processes")) == entries(inline)
    digest = calispan.load_model(model).digest
    Path("far/weights").write_bytes(Path("far/weights").read_bytes()[::-1])
    assert calispan.load_model(model).digest != digest
    Path("far/weights").unlink()
    with refused("weights file 'weights' is not beside it"):
        calispan.load_model(model)


def test_a_model_cut_off_anywhere_is_refused(tmp_path):
    content = models.onnx_cnn(tmp_path / "m.onnx").read_bytes()
    assert onnx.load_from_string(content).graph.node
    for length in range(0, len(content), 97):
        Path("m.onnx").write_bytes(content[:length])
        with refused("m.onnx: .*cut-off"):
            calispan.load_model("m.onnx")
