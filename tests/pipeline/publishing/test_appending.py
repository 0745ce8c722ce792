"""An append that is stopped at any step, and run again, gives each run exactly once."""

import errno
import fcntl
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray

import calispan
from calispan.pipeline.publishing import publication
from calispan.tasks.core import stream
from calispan.tasks.storage import lease, paths
from calispan.tasks.storage.scratch import Scratch
from tests.helpers import die, random_samples, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")
FIRST, SECOND, OTHER = np.split(random_samples(9, (2,)), 3)


def states_on_the_way(monkeypatch, job):
    """A copy of the folder `out` before each of the job's changes, as a kill would leave it."""
    copies, busy = [], threading.Lock()

    def watching(original):
        def step(path, *arguments, **keywords):
            # What happens inside a staged folder is never seen by anyone.
            hidden = ".staged/" in str(arguments[0] if arguments else path) or "dir_fd" in keywords
            if not hidden and busy.acquire(blocking=False):
                copies.append(linked_copy("out", f"state-{len(copies)}"))
                busy.release()
            return original(path, *arguments, **keywords)

        return step

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, watching(getattr(os, name)))
        job()
    return copies


def linked_copy(source, target):
    """Outputs are linked, so that each keeps the stamp that receipts know it by."""

    def copy(old, new):
        (os.link if old.endswith((".bin", ".h5", ".staged")) else shutil.copy2)(old, new)

    return shutil.copytree(source, target, copy_function=copy)


@pytest.mark.parametrize(
    ("names", "options", "stride"),
    [
        (["r.bin", "r.h5"], {}, 1),
        (["r.zarr", "r.bin"], {}, 1),
        (["r.zarr", "r.bin"], {"histograms": True}, 7),  # These add many steps that are alike.
        (["r.bin", "r.zarr"], None, 3),
    ],
)
@pytest.mark.thorough(but="names0")
def test_an_append_is_stopped_at_every_step(names, options, stride, monkeypatch):
    """With no options, the job is a merge. After every other stop, another job gets in between."""
    monkeypatch.setattr(publication, "_SECONDS_TO_FINISH", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    outputs, runs = [f"out/{name}" for name in names], calispan.record(SECOND)

    def job(**more):
        if options is None:
            return calispan.merge(runs, outputs, append=True, **more)
        return calispan.record(SECOND, None, outputs, append=True, workers=1, **options, **more)

    Path("out").mkdir()
    calispan.record(FIRST, None, outputs, **options or {})
    states = states_on_the_way(monkeypatch, job)
    assert len(states) > 8
    for number, state in enumerate(states[::stride]):
        shutil.rmtree("out")
        Path(state).rename("out")
        for output in outputs:
            assert len(calispan.read_runs(output).minima) in (3, 6)
        between = {x: number % 2 and x.endswith(".bin") for x in outputs}
        calispan.record(OTHER, None, [x for x in outputs if between[x]], append=True)
        job()
        for output in outputs:
            wanted = np.vstack([FIRST, SECOND, *[OTHER] * between[output]]).min(axis=1)
            found = calispan.read_runs(output)
            assert sorted(found.minima[:, 0]) == sorted(wanted), (state, output)
            assert (
                not found.histograms or found.histograms.distribution(0, -9, 9).counts.sum() == 12
            )
        assert sorted(os.listdir("out")) == sorted(names)  # noqa: PTH208
    job(force=True)
    assert len(calispan.read_runs(outputs[0]).minima) in (9, 12)


def test_a_signal_after_the_last_step_does_not_fail_the_job(cli, monkeypatch):
    np.save("x.npy", FIRST)

    def signalling(path):
        paths.delete(path)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(publication, "delete", signalling)
    assert "Recorded 3 samples" in cli("record", "x.npy", "-o", "r.zarr", "--append").out


def test_a_signal_that_python_swallows_still_stops_the_job(cli, monkeypatch):
    np.save("x.npy", FIRST)
    original = calispan.open_dataset

    def swallowing(*arguments, **keywords):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments, **keywords)

    monkeypatch.setattr(calispan, "open_dataset", swallowing)
    cli("record", "x.npy", "-o", "r.bin", status=130)
    assert not Path("r.bin").exists()


def test_an_append_touches_only_the_last_chunks(monkeypatch):
    monkeypatch.setattr(stream, "_MOST_ROWS", 4)
    samples = random_samples(23, (2,))
    calispan.record(samples[:10], None, "r.zarr")
    first = Path("r.zarr/min/c/1/0").stat().st_ino
    calispan.record(samples[10:], None, "r.zarr", append=True)
    assert Path("r.zarr/min/c/1/0").stat().st_ino == first
    store = xarray.open_zarr("r.zarr", consolidated=False)
    np.testing.assert_array_equal(store["min"][:, 0], samples.min(axis=1))
    assert [each["samples"] for each in store.attrs["recordings"]] == [10, 13]


def test_a_file_system_that_can_neither_lock_nor_flush_a_folder(monkeypatch):
    def failing(code):
        def fail(*_):
            raise OSError(code, os.strerror(code))

        return fail

    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    Path(".r.zarr.lease").mkdir()
    Path(".r.zarr.lease/of-a-job-killed-on-another-host").write_text("old")
    calispan.record(FIRST, None, ["r.zarr", "r.bin"])
    assert sorted(path.name for path in Path().iterdir()) == ["r.bin", "r.zarr"]


def test_the_next_job_removes_a_killed_ones_litter_and_spares_a_running_ones(monkeypatch, tmp_path):
    np.save("x.npy", FIRST)
    die("calispan.pipeline.publishing.publication.commit", 1, ["record", "x.npy", "-o", "r.bin"])
    calispan.record(SECOND, None, "r.bin")
    assert sorted(snapshot(".")) == ["r.bin", "x.npy"]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("calispan-scratch-dead").mkdir()
    Path("calispan-scratch-dead/ready").touch()
    with Scratch() as running, Scratch() as second:
        assert set(tmp_path.glob("calispan-*")) == {running.folder, second.folder}
