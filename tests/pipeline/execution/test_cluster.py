"""How a job copes with a cluster's faults."""

import shutil
import socket
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import dask
import distributed
import pytest

import calispan
from calispan.pipeline.execution import cluster as clusters
from calispan.pipeline.execution import executor, progress
from tests.cluster import open_cluster
from tests.helpers import entries, random_samples, refused, write_dataset


@pytest.fixture
def cluster():
    with open_cluster() as cluster:
        yield cluster


@pytest.fixture
def impatient():
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        yield


def on_first_result(monkeypatch, action):
    pending = [action]

    @contextmanager
    def show_progress(*arguments):
        with progress.show_progress(*arguments) as advance:
            yield lambda count: (pending and pending.pop()(), advance(count))

    monkeypatch.setattr(executor, "show_progress", show_progress)


def test_a_worker_dies_and_the_bytes_are_the_same(cluster, cnn, cli, monkeypatch):
    victim, _ = cluster.add_worker(), cluster.add_worker()
    data = write_dataset("x.h5", random_samples(600, (1, 8, 8, 3)))
    calispan.record(data, cnn, "local.bin")
    cluster.wait_for(2)
    on_first_result(monkeypatch, victim.kill)
    flags = ["--scheduler", cluster.address, "--chunk-size", 3, "-o", "far.bin", "-o", "far.zarr"]
    assert "600 of 600 samples" in cli("record", data, "--model", cnn, *flags).err
    assert victim.poll() is not None
    assert Path("far.bin").read_bytes() == Path("local.bin").read_bytes()


@pytest.mark.parametrize("outputs", [["far.bin"], ["far.bin", "far.zarr"]])
@pytest.mark.thorough
def test_a_job_outlives_the_restart_of_its_only_worker(outputs, cluster, cnn, monkeypatch):
    worker, data = cluster.add_worker(), write_dataset("x.h5", random_samples(300, (1, 8, 8, 3)))
    calispan.record(data, cnn, "local.bin")
    cluster.wait_for(1)

    def restart_after_a_long_run():
        # The wait for a worker must count from its loss, however long the job has run.
        real = time.monotonic
        monkeypatch.setattr(
            clusters, "time", Mock(monotonic=lambda: real() + 999, sleep=time.sleep)
        )
        worker.kill()
        cluster.add_worker()

    on_first_result(monkeypatch, restart_after_a_long_run)
    calispan.record(data, cnn, outputs, chunk_size=1, scheduler=cluster.address)
    assert worker.poll() is not None
    assert Path("far.bin").read_bytes() == Path("local.bin").read_bytes()


@pytest.mark.thorough
def test_a_job_outlives_the_restart_of_the_whole_cluster(cnn, monkeypatch):
    data, options = random_samples(300, (1, 8, 8, 3)), {"n_workers": 1, "threads_per_worker": 1}
    expected = entries(calispan.record(data, cnn))
    with distributed.Client(host="127.0.0.1", dashboard_address=None, **options) as client:
        on_first_result(monkeypatch, client.restart)
        assert entries(calispan.record(data, cnn, "runs.zarr", chunk_size=1)) == expected


def test_the_callers_client_is_used_and_needs_no_model_file(cluster, cnn, calib, monkeypatch):
    cluster.add_worker()
    expected = entries(calispan.record(calib, cnn))
    original = clusters.Cluster.compute

    def then_hide_model(*arguments):
        shutil.move(cnn, "hidden")
        return original(*arguments)

    monkeypatch.setattr(clusters.Cluster, "compute", then_hide_model)
    with distributed.Client(cluster.address):
        assert entries(calispan.record(calib, cnn)) == expected
    assert Path("hidden").exists()


@pytest.mark.parametrize(
    ("handicap", "message"),
    [
        ("import sys; sys.modules['calispan'] = None", "Worker .* lacks calispan"),
        (
            "import os; real = os.stat\n"
            "os.stat = lambda p, **k: real('/none' if str(p).endswith('calib.h5') else p, **k)",
            r"Worker .* cannot see .*calib\.h5",
        ),
    ],
    ids=["package", "data"],
)
def test_an_unfit_worker(handicap, message, cluster, calib):
    cluster.add_worker(before=handicap)
    cluster.wait_for(1)
    with refused(message):
        calispan.record(calib, scheduler=cluster.address)


def test_no_workers(cluster, calib, impatient):
    with refused("no worker"):
        calispan.record(calib, scheduler=cluster.address)


def test_a_scheduler_that_dies(cluster, calib, impatient, monkeypatch):
    cluster.add_worker()
    cluster.wait_for(1)
    on_first_result(monkeypatch, cluster.scheduler.kill)
    with refused("failed on the cluster"):
        calispan.record(calib, scheduler=cluster.address, chunk_size=1)


def test_a_scheduler_that_does_not_answer(calib, impatient):
    with socket.create_server(("127.0.0.1", 0)) as silent, refused("No Dask scheduler answers"):
        calispan.record(calib, scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
