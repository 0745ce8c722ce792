"""A real scheduler and real workers, all on this machine's loopback address."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import dask
import distributed
import pytest

import calispan
from calispan.pipeline.jobs import collecting
from tests.helpers import entries, random_samples, refused, write_dataset

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(ExitStack):
    def start(self, program, *arguments, before=""):
        script = f"{before}\nfrom distributed.cli.dask_{program} import main; main()"
        command = [sys.executable, "-c", script, *LOCAL, "--scheduler-file", "s.json", *arguments]
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        return process

    def add_worker(self, before=""):
        return self.start("worker", "--no-nanny", "--nthreads", "1", before=before)

    def wait_for(self, workers):
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=60)


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        cluster.scheduler = cluster.start("scheduler", "--port", "0")
        while not Path("s.json").exists() or not Path("s.json").read_text().endswith("}"):
            assert cluster.scheduler.poll() is None
            time.sleep(0.05)
        cluster.address = json.loads(Path("s.json").read_text())["address"]
        yield cluster


@pytest.fixture
def impatient():
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
        yield


def on_first_result(monkeypatch, action):
    original, pending = collecting.put_rows, [action]

    def put_rows(*arguments):
        if pending:
            pending.pop()()
        original(*arguments)

    monkeypatch.setattr(collecting, "put_rows", put_rows)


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


def test_histograms_from_a_cluster_equal_local_ones(cluster, cnn, calib):
    cluster.add_worker()
    cluster.add_worker()
    local = calispan.record(calib, cnn, histograms=True).histograms
    calispan.record(
        calib, cnn, "far.zarr", histograms=True, chunk_size=1, scheduler=cluster.address
    )
    far = calispan.read_runs("far.zarr").histograms
    assert local.counts.sum() > 0
    assert far.cells.tolist() == local.cells.tolist()
    assert far.counts.tolist() == local.counts.tolist()


def test_the_callers_client_is_used_and_needs_no_model_file(cluster, cnn, calib, monkeypatch):
    cluster.add_worker()
    expected = entries(calispan.record(calib, cnn))
    original = calispan.Plan.chunk_graph

    def then_hide_model(*arguments):
        try:
            return original(*arguments)
        finally:
            shutil.move(cnn, "hidden")

    monkeypatch.setattr(calispan.Plan, "chunk_graph", then_hide_model)
    with distributed.Client(cluster.address):
        assert entries(calispan.record(calib, cnn)) == expected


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
