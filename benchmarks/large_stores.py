"""Memory and append cost at a million runs of 100 tensors: python -m benchmarks.large_stores"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from tests import models

_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def measured(folder, line):
    """Seconds, and the peak in MB of whichever process took most."""
    command = [sys.executable, "-c", _PEAK, sys.executable, "-m", "calispan", *line.split()]
    start = time.perf_counter()
    peak = float(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)
    return time.perf_counter() - start, peak


def main():
    rows, random = {}, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models.chain(folder / "m.tflite", ["NEG", "TANH", "EXP"] * 33)
        np.save(folder / "more.npy", random.normal(size=(1000, 4)).astype("f4"))
        for count in (1_000, 100_000, 1_000_000):
            np.save(folder / "x.npy", random.normal(size=(count, 4)).astype("f4"))
            for line in (
                "record x.npy --model m.tflite -o r.zarr -o r.bin --overwrite",
                "ranges r.zarr",
                "ranges r.zarr --method percentile",
                "merge r.zarr -o copy.zarr",
                "record more.npy --model m.tflite -o r.zarr --append",
            ):
                seconds, peak = measured(folder, line)
                rows.setdefault(line, {"command": line})[count] = f"{seconds:.1f} s, {peak:.0f} MB"
            shutil.rmtree(folder / "copy.zarr")
    print(tabulate(rows.values(), "keys", "github"))


if __name__ == "__main__":
    main()
