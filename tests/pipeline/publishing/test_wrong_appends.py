"""Runs that do not belong together are refused before the work, and nothing changes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calispan
from calispan.tasks.formats import ommd
from tests import models
from tests.helpers import die, random_samples, refused, snapshot

FORMATS = ["r.zarr", "r.bin", "r.h5"]


@pytest.mark.parametrize("output", FORMATS)
@pytest.mark.thorough(but="bin")
def test_the_same_samples_are_not_appended_again(cli, cnn, calib, output):
    cli("record", calib, "--model", cnn, "-o", output)
    cli("merge", output, "-o", "copy.zarr")
    Path("renamed.h5").write_bytes(calib.read_bytes())
    before = snapshot(".")
    for line in (
        ["record", calib, "--model", cnn],
        ["record", "renamed.h5", "--model", cnn, "--limit", 20],
        ["merge", "copy.zarr"],
    ):
        said = cli(*line, "-o", output, "--append", status=1).err
        assert "already holds the same samples" in said and "--force" in said
        assert snapshot(".") == before
    cli("merge", output, "copy.zarr", "-o", "new.zarr")
    cli("record", calib, "--model", cnn, "-o", output, "--append", "--force")
    assert len(calispan.read_runs(output)) == len(calispan.read_runs("new.zarr")) == 74


@pytest.mark.parametrize("output", FORMATS)
def test_the_rest_of_a_dataset_is_appended(cli, cnn, calib, output):
    cli("record", calib, "--model", cnn, "-o", output, "--limit", 20)
    cli("record", calib, "--model", cnn, "-o", output, "--exclude", "0-19", "--append")
    assert len(calispan.read_runs(output)) == 37


@pytest.mark.parametrize("output", FORMATS)
def test_other_preprocessing_is_not_appended(cli, cnn, output):
    for name, pixels in zip("ab", abs(random_samples(2, (8, 8, 3))) * 60, strict=True):
        Image.fromarray(pixels.astype("u1")).save(f"{name}.png")
    cli("record", "a.png", "--model", cnn, "--std", 255, "-o", output)
    line, before = ["record", "b.png", "--model", cnn, "-o", output, "--append"], snapshot(".")
    assert "preprocessing differs" in cli(*line, "--std", 1, status=1).err
    assert snapshot(".") == before
    cli(*line, "--std", 255)


def test_ommd_is_tied_to_its_model(cnn, calib):
    other = models.small_cnn(Path("other.tflite"), seed=1)
    calispan.record(calib, cnn, "r.bin")
    before = snapshot(".")
    with refused("other.tflite"):
        calispan.estimate_ranges("r.bin", other)
    with refused("not of the same model"):
        calispan.record(random_samples(3, (1, 8, 8, 3), 5), other, "r.bin", append=True)
    assert snapshot(".") == before
    assert json.loads(before["r.bin.calispan.json"])["version"] == 1


def test_a_note_is_void_once_another_program_replaces_the_ommd(cnn, calib):
    other = models.small_cnn(Path("other.tflite"), seed=1)
    calispan.record(calib, cnn, "r.bin")
    calispan.record(calib, other, "theirs.bin")
    Path("theirs.bin").replace("r.bin")
    assert calispan.estimate_ranges("r.bin", other).runs == 37


def test_ommd_that_one_could_not_read_is_refused_before_the_work(monkeypatch, cnn, calib):
    monkeypatch.setattr(ommd, "MOST_BYTES", 2000, raising=False)
    with refused("4 GB.*room for only"):
        calispan.record(calib, cnn, ["r.zarr", "r.bin"])
    assert not Path("r.zarr").exists() and not Path("r.bin").exists()


def test_samples_and_rows_cannot_be_confused(cli):
    for name, start in (("a", 0), ("b", 10)):
        np.save(f"{name}.npy", np.arange(start, start + 4.0).reshape(4, 1))
        cli("record", f"{name}.npy", "-o", f"{name}.zarr")
    cli("merge", "a.zarr", "b.zarr", "-o", "all.zarr")
    assert "--exclude-runs" in cli("ranges", "all.zarr", "--exclude", 3, status=1).err
    cli("ranges", "all.zarr", "--exclude-runs", 7, "-o", "r.json")
    assert calispan.read_ranges("r.json")["input_0"] == (0, 12)


@pytest.mark.thorough
def test_quantize_finishes_after_a_kill_between_its_outputs(cli, cnn, calib):
    line = ["quantize", str(calib), "--model", str(cnn), "--method", "minmax", "-o", "q.tflite"]
    line += ["--runs", "k.zarr", "--report", "q.html"]
    die("calispan.pipeline.publishing.publish._rename", 2, line)
    assert Path("q.tflite").exists() != Path("q.html").exists()
    cli(*line)
    found = sorted(path.name for path in Path().iterdir())
    assert found == ["calib.h5", "cnn.tflite", "k.zarr", "q.html", "q.tflite"]
    assert "exists" in cli(*line, status=1).err


def test_the_demo_replaces_only_its_own_unchanged_files(cli, calib):
    cli("demo", "d")
    cli("demo", "d")
    Path("d/calib.h5").write_bytes(calib.read_bytes())
    before = snapshot("d")
    assert "calib.h5: exists, and is not the demo's own" in cli("demo", "d", status=1).err
    assert snapshot("d") == before


def test_the_note_beside_an_ommd_is_all_that_is_added():
    calispan.record(np.eye(2), None, "plain.bin")
    assert sorted(snapshot(".")) == ["plain.bin"]
