"""A batch job learns from the exit status and --json what went wrong, and it learns it soon."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import calispan
from tests import models
from tests.helpers import random_samples, refused

SAMPLES = random_samples(40, (1, 8, 8, 3))


def test_compare_fails_for_a_ruined_model_with_no_bar(cli, cnn, calib):
    other = models.small_cnn(Path("other.tflite"), seed=1)
    line = ["compare", calib, "--model", cnn, "--json", "--quantized"]
    found = json.loads(cli(*line, other, status=1).out)
    assert found["status"] == "failed" and found["shortfalls"]
    found = json.loads(cli(*line, cnn, status=1).out)
    assert found["status"] == "error" and "is the float model itself" in found["error"]


def test_diagnose_fails_for_a_problem(cli, cnn):
    for name, samples in (("old", SAMPLES), ("new", SAMPLES[:5] * 3), ("fine", SAMPLES[::-1] * 1)):
        calispan.record(samples, cnn, f"{name}.zarr")
    line = ["--against", "old.zarr", "--json"]
    assert json.loads(cli("diagnose", "new.zarr", *line, status=1).out)["status"] == "failed"
    assert json.loads(cli("diagnose", "fine.zarr", *line).out)["status"] == "ok"


@pytest.mark.parametrize(
    ("line", "status"), [("diagnose gone.zarr", 1), ("record", 2), ("inspect x --nothing", 2)]
)
def test_json_is_an_object_even_if_the_job_cannot_run(cli, line, status):
    found = json.loads(cli(*line.split(), "--json", status=status).out)
    assert found["status"] == "error" and found["error"]


@pytest.mark.timeout(20)
def test_a_model_past_the_limit_is_not_read(cnn):
    with cnn.open("r+b") as file:
        file.truncate(2_200_000_000)
    tracemalloc.start()
    with refused("2 GB"):
        calispan.load_model(cnn)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**9


def test_a_job_file_that_is_nested_without_end(cli):
    Path("job.toml").write_text("limit = " + "[" * 1000)
    assert "nested too deeply" in cli("record", "--config", "job.toml", status=1).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row.update(min=np.nan), "expected finite min <= max"),
        (lambda row: row.update(min=9), "expected finite min <= max"),
        (lambda row: row.pop("name"), r"`name`.*tensors\[0\]"),
    ],
)
def test_faulty_ranges_are_refused_with_their_place(change, message):
    calispan.export_ranges(calispan.estimate_ranges(calispan.record(np.eye(2))), "r.json")
    document = json.loads(Path("r.json").read_text())
    change(document["tensors"][0])
    Path("r.json").write_text(json.dumps(document))
    with refused(message):
        calispan.read_ranges("r.json")


def test_an_error_names_an_argument_in_python_and_a_flag_on_the_command_line(cli, calib):
    Path("--force.bin").touch()
    with refused(r"^--force.bin: exists.*overwrite=True") as error:
        calispan.record(calib, None, "--force.bin")
    assert "--overwrite" not in str(error.value)
    assert "--overwrite" in cli("record", calib, "-o", "./--force.bin", status=1).err
    with refused(r"mean=\(123.675,116.28,103.53\) std=58.395\."):
        calispan.Preprocessing(mean=(0.485, 0.456, 0.406), std=0.229)
