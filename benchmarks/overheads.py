"""A cluster's cost per task, and that of the final merge: python -m benchmarks.overheads"""

import tempfile
import time
import timeit
from contextlib import chdir
from functools import partial

from dask.distributed import Client

import calispan
from benchmarks import workloads

TASKS = 2000


def main():
    model, seconds = workloads.cached("resnet8.tflite", workloads.resnet8), []
    data = workloads.noise((1, 32, 32, 3), TASKS)
    # The scheduler runs in this process, so its processor time is the job's serial part.
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        for chunk_size in (100, 100, 1):  # The first only warms the workers.
            start = time.process_time()
            calispan.record(data, model, "a.zarr", chunk_size=chunk_size, overwrite=True)
            seconds.append(time.process_time() - start)
    each = 1000 * (seconds[2] - seconds[1]) / (TASKS * 0.99)
    print(f"Scheduler and client: {each:.2f} ms per task")
    table = calispan.merge(workloads.result(10**6, 30, ".zarr"))
    for output in ("merged.zarr", "merged.bin"):
        # The best of three: a virtual machine can be very slow to hand out fresh page cache.
        merge = partial(calispan.merge, table, output, overwrite=True)
        print(f"A million runs to {output}: {min(timeit.repeat(merge, number=1, repeat=3)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
