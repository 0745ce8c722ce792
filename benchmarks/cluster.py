"""What a cluster costs: python -m benchmarks.cluster [--workers 100] [--samples 1000000]

The scheduler, the workers, the graph, the checkpoint and the outputs are real. Inference is
SIMULATED: a task waits for as long as MobileNet would take on one core, and reads no data. The
model that is sent has as many tensors but no weights, since all workers share one process here.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import dask
import numpy as np
from dask.distributed import Client, LocalCluster, Worker

from benchmarks import limit, workloads
from calispan.pipeline.cli import cli
from calispan.tasks.statistics.extremes import Extremes
from calispan.tasks.work.recorded import flattened

SHAPE = (1, 224, 224, 3)


def simulated_chunk(seconds, model, statistics, bench, rows, chunk):
    time.sleep(seconds * len(chunk))
    maxima = np.random.default_rng(rows.start).random((len(chunk), len(model.tensors)), np.float32)
    extremes = Extremes.from_state({"min": -maxima, "max": maxima})
    return {"files": np.full(len(chunk), ""), **flattened({"extremes": extremes})}


def serve(address, count):
    async def run():
        # Each would otherwise sample and watch the process that they all share.
        quiet = {
            "nthreads": 1,
            "memory_limit": 0,
            "dashboard": False,
            "host": "127.0.0.1",
            "silence_logs": 40,
        }
        workers = [await Worker(address, **quiet) for _ in range(count)]
        await asyncio.gather(*(worker.finished() for worker in workers))

    with dask.config.set(
        {
            "distributed.worker.profile.enabled": False,
            "distributed.admin.system-monitor.interval": "1h",
            "distributed.admin.tick.interval": "10s",
            "distributed.admin.tick.limit": "1h",
        }
    ):
        asyncio.run(run())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--samples", type=int, default=1_000_000)
    arguments = parser.parse_args()
    model = workloads.cached("mobilenet.tflite", workloads.mobilenet)
    data = workloads.repeated(SHAPE, arguments.samples)
    one_core = limit.bare_settings(model)[0][:1]
    seconds = min(limit.bare_seconds(one_core, [[np.ones(SHAPE, "f4")]] * 50) for _ in range(3))
    model = workloads.cached("chain-224.tflite", partial(workloads.chain, 30, shape=SHAPE))
    from benchmarks.cluster import simulated_chunk as importable  # Workers cannot find __main__.

    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("calispan.pipeline.measuring.plan.record_chunk", partial(importable, seconds)),
    ):
        host = multiprocessing.get_context("spawn").Process(
            target=serve, args=(cluster.scheduler_address, arguments.workers)
        )
        host.start()
        try:
            client.wait_for_workers(arguments.workers)
            command = ["record", data, "--model", model, "--scheduler", cluster.scheduler_address]
            command += ["-o", Path(scratch, "runs.zarr"), "-o", Path(scratch, "runs.bin")]
            start = time.perf_counter()
            cli.main(list(map(str, command)), standalone_mode=False)
            took = time.perf_counter() - start
        finally:
            host.kill()
    ideal = seconds * arguments.samples / arguments.workers
    print(
        f"{arguments.samples:,} simulated samples of {1000 * seconds:.1f} ms: "
        f"{took:.1f} s against an ideal {ideal:.1f} s, an efficiency of {ideal / took:.0%}"
    )


if __name__ == "__main__":
    main()
