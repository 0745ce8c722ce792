"""What every job must do."""

import time
from pathlib import Path

import dask
import distributed
import pytest

from calispan.pipeline.execution import graph
from tests.cluster import open_cluster
from tests.helpers import die, snapshot

WORK = "calispan.pipeline.execution.graph._work"
WORKBENCHES = "sum(type(x).__name__ == 'Workbench' for x in __import__('gc').get_objects())"
JOBS = {
    "record": "--histograms -o OUT/runs.zarr -o OUT/runs.bin",
    "pack": "-o OUT/x.zarr",
    "dataset": "-o OUT/x.h5",
    "compare": "--quantized int8.tflite --json --runs OUT/kept.zarr",
    "quantize": "--method mse -o OUT/q.tflite --runs OUT/kept.zarr",
}


@pytest.fixture(params=JOBS)
def job(request, cnn, calib, cli):
    """Gives the job's command, for a folder of its own."""
    if request.param == "compare":
        cli("quantize", calib, "--model", cnn, "--method", "minmax", "-o", "int8.tflite")

    def command(folder, *flags):
        Path(folder).mkdir(exist_ok=True)
        own = JOBS[request.param].replace("OUT", folder).split()
        return [request.param, "calib.h5", "--model", "cnn.tflite", *own, *flags]

    return command


@pytest.fixture
def result(job, cli):
    """Runs the job, and gives all that it made, but for how its kept work was cut into parts."""

    def run(folder, *flags):
        outcome = cli(*job(folder, *flags))
        files = {name: data for name, data in snapshot(folder).items() if "/kept/" not in name}
        return files, outcome.out if "--json" in job(folder) else ""

    return run


@pytest.fixture
def worked(monkeypatch):
    """The rows of each chunk that this process works on."""
    sizes, original = [], graph._work

    def counting(*arguments):
        sizes.append(len(arguments[-1]))
        return original(*arguments)

    monkeypatch.setattr(graph, "_work", counting)
    return sizes


@pytest.fixture(scope="module")
def cluster():
    with open_cluster() as cluster:
        cluster.add_worker()
        cluster.add_worker()
        cluster.wait_for(2)
        yield cluster


@pytest.mark.thorough(but="record")
def test_any_local_scheduler_gives_the_same_bytes(result):
    expected = result("sync", "--scheduler", "sync", "--workers", 1)
    assert expected[0]
    assert result("threads", "--scheduler", "threads", "--workers", 3) == expected
    assert result("processes", "--scheduler", "processes", "--workers", 2) == expected


@pytest.mark.thorough(but="record|compare")
def test_a_cluster_gives_the_same_bytes_and_lets_go_of_the_models(result, cluster, monkeypatch):
    expected = result("local")
    monkeypatch.setattr("calispan.pipeline.execution.local.Local.compute", None)
    with distributed.Client(cluster.address, set_as_default=False) as client:
        assert result("far", "--scheduler", cluster.address) == expected
        for _ in range(50):
            held = sum(client.run(eval, WORKBENCHES).values())
            if not held:
                break
            time.sleep(0.1)
    assert held == 0


def test_only_record_takes_the_current_client_unasked(job, cli, cluster, monkeypatch):
    used, original = [], distributed.Client.get
    monkeypatch.setattr(
        distributed.Client, "get", lambda *a, **k: used.append(1) or original(*a, **k)
    )
    with distributed.Client(cluster.address):
        cli(*job("out"))
    assert bool(used) == (job("out")[0] == "record")


def test_a_scheduler_in_dasks_configuration_is_used(job, cli, monkeypatch):
    monkeypatch.setattr("dask.threaded.get", None)
    monkeypatch.setattr("dask.multiprocessing.get", None)
    with dask.config.set(scheduler="synchronous"):
        assert "(100%)" in cli(*job("out")).err


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM"])
@pytest.mark.thorough(but="SIGKILL")
def test_it_resumes_to_the_same_bytes(how, job, result, worked):
    worked.clear()
    expected, whole = result("whole"), sum(worked)
    said = die(WORK, 4, job("killed"), how)
    if how != "SIGKILL":
        assert "Run the same command again to resume" in said and "Traceback" not in said
    worked.clear()
    assert result("killed") == expected
    assert sum(worked) <= whole - 3
    assert sum(worked) > 0 or how == "SIGTERM"  # That may let a job's last chunk finish.


@pytest.mark.thorough(but="record|dataset|pack")
def test_a_kill_just_before_the_output_appears_costs_no_recording(job, result, worked):
    if job("out")[0] == "compare":
        where = "calispan.pipeline.jobs.compare.finish_kept"
    else:
        where = "calispan.pipeline.publishing.publish._rename"
    expected = result("whole")
    die(where, 1, job("killed"))
    worked.clear()
    assert result("killed") == expected
    assert sum(worked) == (1 + 37 if job("out")[0] == "quantize" else 0)  # Build, and score.
