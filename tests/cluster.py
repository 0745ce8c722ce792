"""A real scheduler and real workers, all on this machine's loopback address."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import distributed

LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(ExitStack):
    def start(self, program, *arguments, before=""):
        script = f"{before}\nfrom distributed.cli.dask_{program} import main; main()"
        command = [sys.executable, "-c", script, *LOCAL, "--scheduler-file", self.file, *arguments]
        process = self.enter_context(
            subprocess.Popen(command, cwd=self.file.parent, stderr=subprocess.DEVNULL)
        )
        self.callback(process.kill)
        return process

    def add_worker(self, before=""):
        return self.start("worker", "--no-nanny", "--nthreads", "1", before=before)

    def wait_for(self, workers):
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=60)


@contextmanager
def open_cluster():
    with Cluster() as cluster:
        cluster.file = Path(cluster.enter_context(tempfile.TemporaryDirectory()), "scheduler.json")
        cluster.scheduler = cluster.start("scheduler", "--port", "0")
        while not cluster.file.exists() or not cluster.file.read_text().endswith("}"):
            assert cluster.scheduler.poll() is None
            time.sleep(0.05)
        cluster.address = json.loads(cluster.file.read_text())["address"]
        yield cluster
