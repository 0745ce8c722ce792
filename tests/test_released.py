"""What earlier releases stored must still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray

import calispan
from tests.deployed import infer, sqnr
from tests.helpers import ROOT, entries, snapshot

RELEASED = ROOT / "tests/released"


def test_unfinished_work_with_a_weak_fingerprint_is_left_as_it_is(cli):
    shutil.copytree(RELEASED / "images-v1-unfinished", ".", dirs_exist_ok=True)
    command = ["record", "photos", "--model", "model.tflite", "--resize", "crop"]
    command += ["--mean", "1,2,3", "--channels", "bgr", "--std", 64, "-o", "runs.zarr"]
    before = snapshot(".")
    assert "from an earlier calispan" in cli(*command, status=1).err
    assert snapshot(".") == before


@pytest.fixture
def second_release():
    """Made from data.npy and m.onnx. Gives what those give today."""
    shutil.copytree(RELEASED / "c6b1f0d", ".", dirs_exist_ok=True)
    return entries(calispan.record("data.npy", "m.onnx"))


@pytest.mark.parametrize("name", ["runs.zarr", "runs.bin", "runs.h5"])
def test_released_runs_open_and_take_more(name, second_release):
    rest = calispan.open_dataset("data.npy", exclude="0-2")
    calispan.record(rest, "m.onnx", name, append=True)
    assert_close(entries(calispan.read_runs(name)), second_release)


def test_released_datasets_open(second_release):
    samples = np.load("data.npy")
    for name, count in (("packed.zarr", 32), ("dataset.h5", 3)):
        found = calispan.lazy_array(calispan.open_dataset(name, "m.onnx"))
        np.testing.assert_array_equal(found, samples[:count])


def test_a_released_recipe_builds_the_released_model(second_release):
    calispan.quantize("data.npy", "m.onnx", "new.onnx", recipe="recipe.json")
    assert sqnr(*(infer(x, np.load("data.npy")) for x in ("q.onnx", "new.onnx"))) > 60


def test_released_kept_recordings_open_but_serve_no_new_job(cli, second_release):
    assert_close(entries(calispan.read_runs("kept-quantize.zarr", "m.onnx")), second_release)
    before, data = snapshot("."), ["data.npy", "--model", "m.onnx"]
    for line in (
        ["quantize", *data, "-o", "new.onnx", "--runs", "kept-quantize.zarr"],
        ["compare", *data, "--quantized", "q.onnx", "--runs", "kept-compare.zarr"],
        ["record", *data, "-o", "unfinished.zarr"],
    ):
        said = cli(*line, status=1).err
        assert "from an earlier calispan" in said and "left as it is" in said
        assert calispan.inspect(line[-1])
    assert snapshot(".") == before


def test_a_released_note_names_the_model_of_its_ommd():
    found = calispan.read_runs(RELEASED / "ommd-note-v1/runs.bin")
    assert found.model_digest == calispan.load_model(RELEASED / "c6b1f0d/m.onnx").digest


def assert_close(found, wanted):
    assert found == [{key: pytest.approx(x, abs=1e-5) for key, x in run.items()} for run in wanted]


@pytest.mark.parametrize(("name", "histograms"), [("runs-v1", False), ("runs-v1-histograms", True)])
def test_a_new_store_has_the_released_arrays_and_attributes(name, histograms, calib):
    calispan.record(calib, None, "new.zarr", histograms=histograms)
    old, new = (
        xarray.open_zarr(x, consolidated=False) for x in (RELEASED / f"{name}.zarr", "new.zarr")
    )
    assert (set(new.coords), set(new.attrs)) == (set(old.coords), {*old.attrs, "recordings"})
    assert {k: (v.dims, v.dtype) for k, v in new.variables.items()} == {
        k: (v.dims, v.dtype) for k, v in old.variables.items()
    }


def test_saved_blocks_of_layout_1_give_their_model(cli, monkeypatch):
    shutil.copytree(RELEASED / "blocks-v1", ".", dirs_exist_ok=True)
    monkeypatch.setattr("calispan.pipeline.blockwise.walk.execute", None)  # No task may run.
    # A copy of the data would be another job's.
    owner = json.loads(Path("kept.zarr/zarr.json").read_text())["attributes"]["kept_by"]
    source = type(calispan.open_dataset("data.npy").source)
    monkeypatch.setattr(source, "fingerprint", lambda _: owner["fingerprint"]["data"])
    flags = ["--model", "m.onnx", "--weight-bits", 4, "--runs", "kept.zarr"]
    cli("quantize", "data.npy", *flags, "-o", "new.onnx")
    assert sqnr(*(infer(x, np.load("data.npy")) for x in ("q.onnx", "new.onnx"))) > 60
