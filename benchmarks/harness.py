"""Run jobs in fresh processes, interleaved, and measure their time and peak memory."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0

    @property
    def median(self):
        return statistics.median(self.seconds)

    @property
    def spread(self):
        return (max(self.seconds) - min(self.seconds)) / self.median


def run(job, timings=None, **arguments):
    """Run a function of benchmarks.jobs, by name, as a whole process."""
    timings = timings or Timings()
    command = [sys.executable, "-m", "benchmarks.jobs", job, json.dumps(arguments, default=str)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    with process.stderr:
        errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    timings.seconds.append(time.perf_counter() - start)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{job} failed:\n{errors.decode()}")
    timings.peak_mb = max(timings.peak_mb, usage.ru_maxrss / 1024)
    return timings
