import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import calispan
from calispan.pipeline.jobs import record as recording
from calispan.tasks.formats import minmax_hdf5
from tests import models
from tests.helpers import f32, refused, snapshot, write_dataset


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(recording, "_run", lambda *_: pytest.fail("the work began"))


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (["new.h5", "old.bin"], {}, "old.bin: exists"),
        (["old.bin"], {"append": True}, "old.bin: not an OMMD file"),
        (["old.bin"], {"append": True, "overwrite": True}, "contradict"),
        (["calib.h5"], {"overwrite": True}, "own input"),
        (["link.h5"], {"overwrite": True}, "own input"),
        (["hard.bin"], {"overwrite": True}, "own input"),
        (["a.bin", "./a.bin"], {}, "twice"),
        (["runs.txt"], {}, "suffix"),
        (["nowhere/runs.bin"], {}, "folder does not exist"),
        (["folder.bin"], {"overwrite": True}, "is a folder"),
    ],
)
def test_outputs_are_checked_first(outputs, options, message, cnn, calib, tmp_path, no_work):
    Path("old.bin").write_text("not ours")
    Path("link.h5").symlink_to(calib)
    os.link(cnn, "hard.bin")
    Path("folder.bin").mkdir()
    before = snapshot(tmp_path)
    with refused(message):
        calispan.record(calib, cnn, outputs, **options)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("store", ["data.zarr", "DATA.ZARR"])
def test_no_output_goes_inside_the_data(store, no_work):
    zarr.create_array(store, data=np.ones((3, 2), np.float32))
    with refused("own input"):
        calispan.record(store, None, f"{store}/runs.bin")


def test_another_models_file_is_refused_first(cnn, calib, tmp_path, request):
    calispan.record(calib, None, "data.bin")
    calispan.record(calib, models.small_cnn(tmp_path / "other.tflite", seed=1), "other.h5")
    request.getfixturevalue("no_work")
    for output in ("data.bin", "other.h5"):
        with refused("not of the same model"):
            calispan.record(calib, cnn, output, append=True)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, ""), KeyboardInterrupt()])
def test_a_failure_while_writing_changes_no_output(failure, calib, tmp_path, monkeypatch, cli):
    calispan.record(calib, None, ["a.bin", "b.h5"])
    before = snapshot(tmp_path)

    def fail(*_):
        raise failure

    monkeypatch.setattr(minmax_hdf5, "_write_runs", fail)
    full = isinstance(failure, OSError)
    outcome = cli(
        "record",
        calib,
        "-o",
        "a.bin",
        "-o",
        "b.h5",
        "--append",
        "--force",
        status=1 if full else 130,
    )
    assert ("b.h5: cannot write it: No space left" if full else "Interrupted") in outcome.err
    assert snapshot(tmp_path) == before


@pytest.mark.thorough
def test_jobs_that_append_at_once_lose_no_run():
    script = (
        "import calispan, sys\n"
        "for _ in range(3):\n"
        "    calispan.record(sys.argv[1], None, sys.argv[2:], append=True, force=True)"
    )
    outputs = ["runs.bin", "runs.h5", "runs.zarr"]
    jobs = []
    for job in range(3):
        data = write_dataset(f"{job}.h5", f32([job], [job]))
        order = outputs[:: (-1) ** job]
        jobs.append(subprocess.Popen([sys.executable, "-c", script, data, *order]))
    assert [job.wait() for job in jobs] == [0, 0, 0]
    for output in outputs:
        assert np.bincount(calispan.read_runs(output).minima[:, 0].astype(int)).tolist() == [6] * 3


def test_links_and_permissions_survive(calib):
    calispan.record(calib, None, "real.bin")
    Path("real.bin").chmod(0o640)
    Path("LINK.BIN").symlink_to("real.bin")
    calispan.record(calib, None, "LINK.BIN", append=True, force=True)
    assert len(calispan.read_runs("real.bin")) == 74
    assert Path("real.bin").stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs a folder that root cannot write")
def test_an_unwritable_folder(calib, no_work):
    with refused("cannot write it.*permissions"):
        calispan.record(calib, None, "/proc/runs.bin")
