import os
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray

import calispan
from calispan.pipeline.measuring import plan as planning
from tests import models
from tests.helpers import ROOT, die, random_samples, refused, snapshot, warned, write_dataset

OUTPUTS = ["runs.bin", "runs.zarr", "runs.h5"]
RECORD = "calispan.pipeline.measuring.plan.record_chunk"
PUBLISH = "calispan.pipeline.publishing.publish"
CHECKPOINT = "calispan.pipeline.execution.checkpoint"


def read(path):
    with warnings.catch_warnings(action="ignore"):  # Its job may be unfinished.
        return calispan.read_runs(path)


def command(folder, *flags):
    Path(folder).mkdir(exist_ok=True)
    outputs = [part for name in OUTPUTS for part in ("-o", f"{folder}/{name}")]
    return ["record", "calib.h5", "--model", "cnn.tflite", "--chunk-size", "4", *outputs, *flags]


@pytest.fixture
def recorded(monkeypatch, cnn, calib):
    """The size of each chunk that this process records."""
    sizes, original = [], planning.record_chunk

    def counting(*arguments):
        sizes.append(len(arguments[-1]))
        return original(*arguments)

    monkeypatch.setattr(planning, "record_chunk", counting)
    return sizes


@pytest.mark.parametrize("first_flags", [[], ["--append", "--force"]])
@pytest.mark.parametrize(
    ("where", "count", "chunks_left"),
    [
        (RECORD, 1, 10),
        (RECORD, 7, 4),
        (f"{PUBLISH}.seal", 2, 0),
        (f"{PUBLISH}._rename", 2, 0),
        (f"{CHECKPOINT}:Checkpoint.finish", 1, 0),
    ],
)
@pytest.mark.thorough(but="flags0")
def test_a_killed_job_resumes_to_the_same_bytes(
    where, count, chunks_left, first_flags, recorded, cli
):
    for folder in ("whole", "killed") if first_flags else ():
        cli(*command(folder, "--limit", "3"))
    cli(*command("whole", *first_flags))
    # Appending looks at one sample first, to check the model.
    die(where, count + bool(first_flags and where == RECORD), command("killed", *first_flags))
    if first_flags and "finish" not in where:
        with warned("unfinished"):
            assert len(calispan.read_runs("killed/runs.zarr")) == 3
    recorded.clear()
    cli(*command("killed", *first_flags, "--workers", "3"))
    assert len(recorded) - bool(first_flags and "finish" not in where) == chunks_left
    assert snapshot("killed") == snapshot("whole")


@pytest.mark.parametrize("flags", [[], ["--append"], ["--overwrite"]])
@pytest.mark.thorough(but="flags1")
def test_any_flag_resumes_and_earlier_runs_stay(flags, recorded, cli):
    cli(*command("out", "--limit", "3"))
    die(RECORD, 9, command("out", "--append", "--force"))
    recorded.clear()
    said = cli(*command("out", *flags, "--chunk-size", "3")).err
    assert sum(recorded) <= 13 and f"Resuming: {38 - sum(recorded)} of 37" in said
    for name in OUTPUTS:
        assert len(calispan.read_runs(f"out/{name}")) == 40


def test_an_unfinished_store_is_never_taken_for_a_result(recorded, cli, tmp_path):
    die(RECORD, 5, command("out"))
    store = xarray.open_zarr("out/runs.zarr", consolidated=False)
    assert (store.attrs["finished"], list(store)) == (False, [])
    assert calispan.inspect("out/runs.zarr")["finished"] is False
    with refused("unfinished"):
        calispan.merge("out/runs.zarr", "x.bin")
    with refused("unfinished work"):
        calispan.merge(calispan.record("calib.h5"), "out/runs.zarr", append=True)

    other = models.small_cnn(tmp_path / "other.tflite", seed=1)
    assert "in its model." in cli(*command("out", "--model", other), status=1).err
    assert "in its choice of samples" in cli(*command("out", "--limit", 9), status=1).err
    write_dataset("calib.h5", random_samples(37, (1, 8, 8, 3), seed=1))
    assert "in its data" in cli(*command("out", "--append"), status=1).err
    recorded.clear()
    cli(*command("out", "--overwrite"))
    assert sum(recorded) == 37


def test_a_damaged_chunk_is_redone(recorded, cli):
    cli(*command("whole"))
    die(f"{PUBLISH}.seal", 1, command("killed"))
    next(Path("killed").rglob("4-8.npz")).write_bytes(b"PK\x03\x04")
    recorded.clear()
    cli(*command("killed"))
    assert recorded == [4]
    assert snapshot("killed") == snapshot("whole")


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.thorough(but="True")
def test_merged_parts_replace_their_chunks_and_count_each_sample_once(damaged, recorded, cli):
    cli(*command("whole", "--histograms"))
    die(RECORD, 23, command("killed", "--histograms", "--chunk-size", "1"))
    sizes = {p: len(range(*map(int, p.stem.split("-")))) for p in Path("killed").rglob("*.npz")}
    assert len(sizes) < sum(sizes.values()) == 22
    widest = max(sizes, key=sizes.get)
    if damaged:
        widest.write_bytes(b"")
    assert "in its options" in cli(*command("killed"), status=1).err
    recorded.clear()
    cli(*command("killed", "--histograms"))
    assert sum(recorded) == 15 + damaged * sizes[widest]
    assert snapshot("killed") == snapshot("whole")


def test_a_kill_between_a_merge_and_its_tidying_counts_nothing_twice(recorded, cli):
    cli(*command("whole", "--histograms"))
    drop = "calispan.tasks.formats.saved_parts:SavedParts.drop"
    die(drop, 2, command("killed", "--histograms", "--chunk-size", "1"))
    cli(*command("killed", "--histograms"))
    assert snapshot("killed") == snapshot("whole")


def record_released(store):
    calispan.record(np.arange(40, dtype="f4").reshape(20, 2), None, store, histograms=True)


@pytest.mark.parametrize(
    ("release", "damaged", "redone"),
    [
        ("v1-unfinished", "", 3),
        ("v1-unfinished", "16-17.counts", 4),
        ("v1-unfinished", "histograms", 19),
        ("v1-unfinished", "3-4", 19),
        ("v1-unfinished-layout-2", "", 3),
    ],
)
def test_a_released_unfinished_store_resumes(release, damaged, redone, recorded):
    shutil.copytree(ROOT / f"tests/released/runs-{release}.zarr", "old.zarr")
    if damaged:
        next(Path("old.zarr").rglob(f"{damaged}.npz")).write_bytes(b"")
    record_released("old.zarr")
    assert sum(recorded) == redone
    record_released("new.zarr")
    assert snapshot("old.zarr") == snapshot("new.zarr")


def test_chunks_that_shared_a_released_sum_are_lost_together(recorded, monkeypatch):
    shutil.copytree(ROOT / "tests/released/runs-v1-unfinished.zarr", "old.zarr")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("calispan.pipeline.jobs.record.execute", lambda *_: 1 / 0)
        record_released("old.zarr")
    next(Path("old.zarr").glob("*/parts-*/0-1.npz")).unlink()
    record_released("old.zarr")
    record_released("new.zarr")
    assert snapshot("old.zarr") == snapshot("new.zarr")


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM"])
def test_an_interrupt_says_how_to_resume(how, recorded):
    said = die(RECORD, 3, command("out"), how)
    assert "Run the same command again to resume" in said
    assert "Traceback" not in said
    assert [path.name for path in Path("out").iterdir()] == ["runs.zarr"]


def test_bad_input_leaves_the_store_as_it_was(calib, tmp_path):
    write_dataset("bad.h5", [*random_samples(9, (2,)), np.arange(2)])
    calispan.record(calib, None, "old.zarr")
    before = snapshot(tmp_path)
    for output in ("old.zarr", "new.zarr"):
        with refused("sample 9"):
            calispan.record("bad.h5", None, output, append=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.thorough(but="zarr")
def test_a_full_disk_loses_nothing(name, cnn, calib, cli):
    calispan.record(calib, cnn, name)
    before = calispan.read_runs(name).minima

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))

    arguments = ["record", calib, "--model", cnn, "-o", name]
    done = subprocess.run(
        [sys.executable, "-m", "calispan", *arguments, "--overwrite", "--chunk-size", "37"],
        preexec_fn=limit_files,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert f"{name}: cannot write it" in done.stderr
    assert "Traceback" not in done.stderr
    np.testing.assert_array_equal(read(name).minima, before)
    cli(*arguments, "--overwrite")
