"""A cluster's cost per task, and the final merge, beside an earlier commit.

python -m benchmarks.overheads [COMMIT]
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from dask.distributed import Client

import calispan

ROOT, ROUNDS, TASKS = Path(__file__).parent.parent, 3, 2000


def measure(model, data, runs):
    """This part runs under either commit, so it uses only the public API."""
    found, seconds = {}, []
    # The scheduler runs in this process, so its processor time is the job's serial part.
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        for chunk_size in (100, 100, 1):  # The first only warms the workers.
            start = time.process_time()
            calispan.record(data, model, "a.zarr", chunk_size=chunk_size, overwrite=True)
            seconds.append(time.process_time() - start)
    found["Scheduler and client, ms per task"] = 1000 * (seconds[2] - seconds[1]) / (TASKS * 0.99)
    table = calispan.merge(runs)
    for output in ("merged.zarr", "merged.bin"):
        # The best of three: a virtual machine can be very slow to hand out fresh page cache.
        seconds = timeit.repeat(
            partial(calispan.merge, table, output, overwrite=True), number=1, repeat=3
        )
        found[f"A million runs to {output}, s"] = min(seconds)
    print(json.dumps(found))


def main(commit="63f0ea5"):
    from benchmarks import harness, workloads

    model = workloads.cached("resnet8.tflite", workloads.resnet8)
    inputs = model, workloads.noise((1, 32, 32, 3), TASKS), workloads.result(10**6, 30, ".zarr")
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(Path(scratch, "old"), filter="data")

        def under(tree):
            environment = {**os.environ, "PYTHONPATH": str(tree / "src")}
            command = [sys.executable, __file__, "--measure", *inputs]
            return json.loads(subprocess.check_output(command, cwd=scratch, env=environment))

        pairs = [(under(Path(scratch, "old")), under(ROOT)) for _ in range(ROUNDS)]
    for name in pairs[0][0]:
        old, new = np.array([[side[name] for side in pair] for pair in pairs]).T
        ratio = harness.with_spread(new / old)
        print(f"{name}: {np.median(new):.2f} against {np.median(old):.2f}, {ratio} of it")


if __name__ == "__main__":
    measure(*sys.argv[2:]) if "--measure" in sys.argv else main(*sys.argv[1:])
