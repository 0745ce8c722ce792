import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import calispan
from tests.helpers import f32, snapshot, write_dataset
from tests.model_builder import ModelBuilder


def test_record_merge_and_inspect(cli, cnn, calib):
    outcome = cli("record", calib, "--model", cnn, "-o", "a.bin", "-o", "a.h5")
    assert outcome.out.startswith("Recorded 37 samples of 7 tensors")
    assert len(outcome.out.splitlines()) == 1
    assert outcome.err.endswith("Recording: 37 of 37 samples (100%)\n")
    assert "74 runs" in cli("merge", "a.bin", "a.h5", "-o", "both.ommd").out
    kinds = {"both.ommd": "runs", "a.h5": "runs", cnn: "model", calib: "dataset"}
    for path, kind in kinds.items():
        assert json.loads(cli("inspect", path, "--json").out)["kind"] == kind
        assert f"kind: {kind}" in cli("inspect", path).out
    assert "SOFTMAX" in cli("inspect", "a.bin", "--model", cnn).out


@pytest.mark.parametrize("name", ["missing.h5", "text.h5"])
def test_data_that_cannot_be_opened(name, cli, tmp_path):
    Path("text.h5").write_text("not HDF5")
    assert cli("record", name, "-o", "runs.bin", status=1).err.startswith(f"error: {name}: ")
    assert name in cli("inspect", name, status=1).err
    assert list(snapshot(tmp_path)) == ["text.h5"]


def test_json_stays_valid_and_names_stay_text(cli):
    model = ModelBuilder()
    model.save(Path("m.tflite"), [model.op("NEG", [model.input((1,))], name="\x1b[2J1e5")])
    write_dataset("x.h5", f32([np.inf]))
    assert "warning: NaN or inf" in cli("record", "x.h5", "--model", "m.tflite", "-o", "r.bin").err
    summary = json.loads(cli("inspect", "r.bin", "--json").out, parse_constant=pytest.fail)
    assert summary["tensors"][0]["max"] == "inf"
    assert "\\x1b[2J1e5" in cli("inspect", "m.tflite").out


@pytest.mark.thorough
def test_demo_runs_twice_and_spares_other_files(cli, calib):
    cli("demo", "d")
    Path("d/photos/0.png").write_text("mine")
    assert "probabilities" in cli("demo", "d").out
    assert Path("d/photos/0.png").read_text() == "mine" and len(snapshot("d/photos")) == 64
    assert {"calib.h5", "fashion.tflite", "minmax.bin", "minmax.h5"} <= set(snapshot("d"))
    runs = calispan.read_runs("d/minmax.h5", "d/fashion.tflite")
    assert len(runs) == 400
    assert np.median(runs.maxima[:, -1]) > 0.9  # A trained model is sure of most images.
    assert "not the demo's" in cli("demo", calib.parent, status=1).err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "calispan", "record", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--scheduler" in done.stdout
    assert not imported & {"numpy", "dask", "h5py", "zarr"}


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar(calib, cnn):
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "calispan", "record", calib, "--model", cnn, "-o", "r.bin"]
    subprocess.run(command, stderr=terminal, check=True)
    shown = os.read(screen, 65536).decode()
    assert "%|" in shown
    assert "INFO" not in shown
