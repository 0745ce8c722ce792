"""What is stored, printed or passed on holds no secret, no private file and no sample's value."""

import re
from pathlib import Path

import numpy as np
import pytest

import calispan
from tests import models
from tests.helpers import SECRET, random_samples, refused, snapshot


def with_linked_weights(folder, stored):
    Path(folder).mkdir(parents=True)
    Path(stored).parent.mkdir(parents=True, exist_ok=True)
    saving = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
    path = models.onnx_cnn(Path(folder, "m.onnx"), **saving)
    Path(folder, "w.data").replace(stored)
    Path(folder, "w.data").symlink_to(Path(stored).absolute())
    return path


def test_weights_are_not_read_through_a_link_that_leaves_the_folder():
    model = with_linked_weights("model", "private/key")
    with refused("link that leads out of the model's folder"):
        calispan.quantize(random_samples(20, (1, 3, 8, 8)), model, "q.onnx")
    assert not Path("q.onnx").exists()


@pytest.mark.parametrize(
    ("folder", "stored"),
    [("model", "model/parts/w"), ("models--a--b/snapshots/1/onnx", "models--a--b/blobs/f00d")],
)
def test_a_link_within_the_folder_or_the_cache_entry_is_followed(folder, stored):
    model = with_linked_weights(folder, stored)
    assert len(calispan.record(random_samples(2, (1, 3, 8, 8)), model)) == 2


@pytest.mark.parametrize(
    "url",
    [
        f"memory://{SECRET}@bucket/x.npy",
        f"s3://KEY:SEC/{SECRET}@bucket/x.npy",
        f"memory://bucket/x.npy?token={SECRET}",
    ],
)
def test_a_secret_in_a_url_is_neither_used_nor_printed(cli, url, cnn, calib):
    for line in (
        ["record", url, "-o", "r.zarr"],
        ["record", calib, "--model", url, "-o", "r.zarr"],
        ["record", calib, "--model", cnn, "-o", url.replace("npy", "zarr"), "--json"],
    ):
        outcome = cli(*line, status=1)
        assert "Give credentials through the environment" in outcome.err
        assert SECRET not in outcome.out + outcome.err
    assert SECRET not in cli("record", calib, "-o", "r.zarr", url, status=2).err


def test_no_output_holds_an_absolute_path(cli, cnn, calib, tmp_path):
    data, out = [calib, "--model", cnn], tmp_path / "out"
    out.mkdir()
    cli("record", *data, "--histograms", *(f"-o{out}/r.{x}" for x in ("zarr", "h5", "bin")))
    cli("ranges", out / "r.zarr", "--model", cnn, "-o", out / "r.json")
    cli("report", out / "r.zarr", "--model", cnn, "-o", out / "r.html")
    cli("pack", *data, "-o", out / "p.zarr")
    flags = ["--runs", out / "k.zarr", "--report", out / "q.html", "--save-recipe", out / "q.json"]
    cli("quantize", *data, "--method", "minmax", "-o", out / "q.tflite", *flags)
    flags = ["--runs", out / "c.zarr", "--report", out / "c.html"]
    cli("compare", *data, "--quantized", out / "q.tflite", *flags)
    assert not [name for name, x in snapshot(out).items() if tmp_path.name.encode() in x]
    runs = calispan.read_runs(out / "r.zarr")
    assert set(runs.origins["dataset"]) == {"../calib.h5"}


def test_a_report_shows_no_value_of_a_one_value_input(cli):
    salaries = np.random.default_rng(0).integers(31_001, 98_999, (40, 1, 1)).astype("f4")
    salaries[7] = 7_654_321
    nodes = [("MatMul", ["x", "w"], "y")]
    model = models.onnx_model(Path("m.onnx"), nodes, {"x": (1, 1)}, {"w": [[0.37, -0.011]]})
    calispan.record(salaries, model, "r.zarr", histograms=True)
    cli("report", "r.zarr", "--model", model, "-o", "r.html")
    page = re.sub(r"(?s)<script>.*?</script>", "", Path("r.html").read_text())
    numbers = np.array(re.findall(r"\d+\.?\d*(?:e\+?\d+)?", page.replace(",", "")), float)
    shown = np.isclose(numbers[:, None], salaries.ravel(), rtol=2e-4).any(axis=0)
    assert not shown[7] and shown.sum() <= 2  # Any page holds a few such numbers by chance.
