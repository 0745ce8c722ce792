"""calispan beside its peers: python -m benchmarks.speed [--rounds 3] [CONTEST...]

Every job is a whole process. It also runs on two samples, which gives its start-up time.
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

import calispan
from benchmarks import agreement, harness, pretrained, workloads
from benchmarks.agreement import (
    same_extremes,
    same_moving_average,
    same_pairs,
    same_percentiles,
    same_runs,
)

FEW = 2
PEERS = Path(__file__).with_name("peers.py")
OURS = {
    "to OMMD": ["-o", "runs.bin"],
    "with histograms": ["-o", "runs.zarr", "--histograms"],
    "one worker": ["-o", "runs.bin", "--workers", 1],
}
CONVERSIONS = {"write HDF5": "runs.h5", "read HDF5": "runs.bin"}


@dataclass
class Contest:
    data: object
    """A file, or a function from a count to a file."""
    model: Path | None
    count: int
    pairs: list
    """Our job, the peer's, the least ratio of speeds to aim for, and how to compare results."""

    def arguments(self, job, count):
        data = self.data(count) if callable(self.data) else self.data
        if job in CONVERSIONS:
            return ["-m", "calispan", "merge", data, "-o", CONVERSIONS[job]]
        if job in OURS:
            model = ["--model", self.model] if self.model else []
            return ["-m", "calispan", "record", data, "--limit", count, *model, *OURS[job]]
        return [PEERS, job, data, count, *([self.model] if self.model else [])]


def mobilenet():
    pairs = [
        ("to OMMD", "onert", 5, same_runs),
        ("to OMMD", "ai_edge", 4, same_moving_average),
        ("to OMMD", "ai_edge_profiler", 1.2, same_moving_average),
        ("to OMMD", "one worker", 1.8, same_runs),
    ]
    model = workloads.cached("mobilenet.tflite", workloads.mobilenet)
    return Contest(workloads.noise((1, 224, 224, 3), 2000), model, 2000, pairs)


def resnet18_onnx():
    pairs = [
        ("to OMMD", "ort_minmax", 1.2, same_extremes),
        ("with histograms", "ort_percentile", 2, same_percentiles),
    ]
    data = pretrained.photos(pretrained.imagenet, 224, 500)
    return Contest(data, pretrained.resnet18(), 300, pairs)


def minilm_onnx():
    pairs = [
        ("to OMMD", "ort_minmax", 1.1, same_extremes),
    ]
    return Contest(pretrained.sentences(0, 1000), pretrained.minilm(), 1000, pairs)


def minilm_masked():
    """Padding puts -FLT_MAX into every sample's attention, which trips the guard each time."""
    return replace(minilm_onnx(), data=pretrained.sentences(0, 1000, length=64))


def small_samples():
    pairs = [("to OMMD", "h5py_minmax", 2.5, same_pairs)]
    return Contest(workloads.noise((1, 28, 28, 1), 100_000), None, 100_000, pairs)


def large_samples():
    pairs = [("to OMMD", "h5py_minmax", 2, same_pairs)]
    return Contest(workloads.noise((1, 224, 224, 3), 10_000), None, 10_000, pairs)


def write_hdf5():
    pairs = [("write HDF5", "h5py_write", 10, same_runs)]
    return Contest(lambda count: workloads.result(count, 100, ".bin"), None, 2000, pairs)


def read_hdf5():
    pairs = [("read HDF5", "h5py_read", 3, same_pairs)]
    return Contest(lambda count: workloads.result(count, 100, ".h5"), None, 2000, pairs)


CONTESTS = {
    make.__name__: make
    for make in (
        *(mobilenet, resnet18_onnx, minilm_onnx, minilm_masked),
        *(small_samples, large_samples, write_hdf5, read_hdf5),
    )
}


def hold(contest, rounds, scratch):
    """A row per job, and a row per pair."""
    names = dict.fromkeys(job for pair in contest.pairs for job in pair[:2])
    counts = (FEW, contest.count)
    jobs = {scratch / job / str(n): contest.arguments(job, n) for n in counts for job in names}
    timings = harness.interleave(jobs, rounds)
    rows = {}
    for job in names:
        start, whole = (timings[scratch / job / str(count)] for count in counts)
        rows[job] = {
            "job": job,
            "whole, s": whole.median,
            "spread": f"{whole.spread:.0%}",
            "start-up, s": start.median,
            "per sample, ms": 1000 * (whole.median - start.median) / (contest.count - FEW),
            "peak, MB": round(whole.peak_mb),
        }
    ratios = []
    for ours, peer, target, compare in contest.pairs:
        result = min((scratch / ours / str(contest.count)).glob("runs.*"))
        runs = calispan.read_runs(result, contest.model)
        distance = compare(runs, scratch / peer / str(contest.count))
        limit = agreement.BIN_TOLERANCE if compare is same_percentiles else agreement.TOLERANCE
        whole, each = (rows[peer][key] / rows[ours][key] for key in ("whole, s", "per sample, ms"))
        ratios.append(
            {
                "ours": ours,
                "beside": peer,
                "target": target,
                "whole job": harness.with_spread(
                    np.divide(
                        *(timings[scratch / x / str(contest.count)].seconds for x in (peer, ours))
                    )
                ),
                "per sample": each,
                "missed": "yes" if target and whole < target else "",
                "results differ by": distance,
                "agree": distance <= limit,
            }
        )
    return list(rows.values()), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=", ".join(CONTESTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    agreed = True
    for name in arguments.contests or CONTESTS:
        contest = CONTESTS[name]()
        with tempfile.TemporaryDirectory() as scratch:
            jobs, ratios = hold(contest, arguments.rounds, Path(scratch))
        print(f"\n## {name}, {contest.count:,} samples")
        for table in (jobs, ratios):
            print("\n" + tabulate(table, "keys", "github", floatfmt=".3g"), flush=True)
        agreed &= all(row["agree"] for row in ratios)
    if not agreed:
        raise SystemExit("Some results disagree.")


if __name__ == "__main__":
    main()
