"""The ways of a large ONNX model, with the limits lowered to fit a small one."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import calispan
from calispan.pipeline.quantizing import builder, preparing
from calispan.tasks import backends
from calispan.tasks.backends.onnx import exporting
from tests import models
from tests.deployed import infer, sqnr
from tests.helpers import random_samples, refused

SAMPLES = random_samples(40, (1, 256))


@pytest.fixture(params=[False, True], ids=["inside", "beside"])
def model(request):
    weights = {x: random_samples(256, (256,), i + 1) / 16 for i, x in enumerate("uv")}
    weights["far"] = np.eye(256)[0] * 40
    nodes = [("MatMul", ["x", "u"], "a"), ("Add", ["a", "far"], "b"), ("MatMul", ["b", "v"], "y")]
    saving = {"save_as_external_data": request.param, "location": "m.data", "size_threshold": 0}
    return models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 256)}, weights, **saving)


@pytest.fixture
def as_if_large(monkeypatch, tmp_path):
    """Gives the folder that working files go to."""
    for module in (builder, preparing):
        monkeypatch.setattr(module, "SMALL_MODEL_BYTES", 2**17)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_it_comes_out_as_one_file_with_the_same_results(model, request):
    calispan.quantize(SAMPLES, model, "small.onnx", save_recipe="r.json")
    temporary = request.getfixturevalue("as_if_large")
    options = {"recipe": "r.json", "tuned_float": "t.onnx"}
    result = calispan.quantize(SAMPLES, model, "q.onnx", report="q.html", **options)
    np.testing.assert_array_equal(infer("q.onnx", SAMPLES), infer("small.onnx", SAMPLES))
    assert sqnr(infer(model, SAMPLES), infer("t.onnx", SAMPLES)) > 90
    stored = onnx.load("q.onnx", load_external_data=False)
    assert not any(tensor.external_data for tensor in stored.graph.initializer)
    assert result.size == Path("q.onnx").stat().st_size == stored.ByteSize()
    assert not list(temporary.iterdir())


def test_its_result_outlives_the_working_files(model, as_if_large):
    result = pickle.loads(pickle.dumps(calispan.quantize(SAMPLES, model, "q.onnx")))
    assert result.plot_depth().axes and not list(as_if_large.iterdir())


def test_weights_that_do_not_fit_go_beside_it(model, as_if_large, monkeypatch):
    monkeypatch.setattr(exporting, "MOST_BYTES", 2**16)
    monkeypatch.setattr(backends, "MOST_BYTES", 2**20)
    result = calispan.quantize(SAMPLES, model, "q.onnx", method="minmax")
    sizes = [Path(name).stat().st_size for name in ("q.onnx", "q.onnx.data")]
    assert sizes[0] < 2**16 < sizes[1] and result.size == sum(sizes)
    assert sqnr(infer(model, SAMPLES), infer("q.onnx", SAMPLES)) > 15
    with refused("q.onnx.data: exists"):
        Path("q.onnx").unlink()
        calispan.quantize(SAMPLES, model, "q.onnx", method="minmax")
