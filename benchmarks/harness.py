"""Run commands in fresh processes, interleaved, and measure their time and peak memory."""

import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil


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


def with_spread(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def interleave(jobs, rounds):
    """`jobs` maps a fresh working folder to the arguments of `python` to run there."""
    timings = {folder: Timings() for folder in jobs}
    for path in {x for arguments in jobs.values() for x in arguments if isinstance(x, Path)}:
        with path.open("rb") as file:  # Or the first job would fill the page cache for the rest.
            while file.read(2**20):
                pass
    for _ in range(rounds):
        for folder, arguments in jobs.items():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            _run([sys.executable, *map(str, arguments)], folder, timings[folder])
    return timings


def _run(command, folder, timings):
    peaks, finished = [0], threading.Event()
    with (folder / "log").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        watcher = threading.Thread(target=_watch, args=(process.pid, peaks, finished))
        watcher.start()
        status = process.wait()
        timings.seconds.append(time.perf_counter() - start)
    finished.set()
    watcher.join()
    if status:
        raise RuntimeError(f"{command} failed:\n{(folder / 'log').read_text()[-2000:]}")
    timings.peak_mb = max(timings.peak_mb, max(peaks) / 1024)


def _watch(pid, peaks, finished):
    """Sum the high-water marks of the processes that live at one time.

    getrusage would count this process's size in theirs.
    """
    while not finished.wait(0.1):
        with suppress(psutil.Error, OSError, TypeError):
            living = (pid, *(child.pid for child in psutil.Process(pid).children(True)))
            statuses = (Path(f"/proc/{each}/status").read_text() for each in living)
            peaks.append(sum(int(re.search(r"VmHWM:\s*(\d+)", x)[1]) for x in statuses))
