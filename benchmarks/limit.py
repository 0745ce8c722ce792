"""Recording beside bare inference: python -m benchmarks.limit [--rounds 5] [WORKLOAD...]

The limit is inference on samples that are already in memory, in a runtime that is already warm,
with whichever use of the cores is faster. calispan reads its data and writes its result. Its
start-up is taken away, as the time of the same job on a few samples, and is measured by itself.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from tabulate import tabulate

import calispan
from benchmarks import harness, mediapipe, pretrained, workloads

CORES, FEW, IN_MEMORY = len(os.sched_getaffinity(0)), 8, 128
JOBS = {"extremes": {}, "histograms": {"histograms": True}, "per channel": {"per_channel": True}}


def unit_range(pixels):
    return pixels / 255


def _mediapipe(name, size, count):
    return mediapipe.model_file(name), pretrained.photos(unit_range, size, count)


WORKLOADS = {
    "mobilenet": lambda: (
        workloads.cached("mobilenet.tflite", workloads.mobilenet),
        pretrained.photos(unit_range, 224, 1000),
    ),
    "pose": partial(_mediapipe, "pose_landmark_full", 256, 600),
    "face_landmark": partial(_mediapipe, "face_landmark", 192, 3000),
    "resnet18": lambda: (pretrained.resnet18(), pretrained.photos(pretrained.imagenet, 224, 300)),
    "minilm_64": lambda: (pretrained.minilm(), pretrained.sentences(0, 600, length=64)),
    "minilm_short": lambda: (pretrained.minilm(), pretrained.sentences(0, 800)),
}


def _litert(model, threads):
    interpreter = Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    indices = [given["index"] for given in interpreter.get_input_details()]

    def run(tensors):
        for index, tensor in zip(indices, tensors, strict=True):
            interpreter.set_tensor(index, tensor)
        interpreter.invoke()

    return run


def _onnxruntime(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    names = [given.name for given in session.get_inputs()]
    return lambda tensors: session.run(None, dict(zip(names, tensors, strict=True)))


def bare_settings(model):
    """One thread on each core, or one sample at a time on all of them."""
    if model.suffix == ".onnx":  # Threads that share a session also share its weights in the cache.
        return [[_onnxruntime(model, 1)] * CORES, [_onnxruntime(model, CORES)]]
    return [[_litert(model, 1) for _ in range(CORES)], [_litert(model, CORES)]]


def bare_seconds(runners, samples):
    waiting = iter(samples)

    def work(run):
        for tensors in waiting:
            run(tensors)

    with ThreadPoolExecutor(len(runners)) as pool:
        start = time.perf_counter()
        list(pool.map(work, runners))
        return (time.perf_counter() - start) / len(samples)


def our_seconds(model, dataset, options, folder):
    seconds = []
    for part in (calispan.open_dataset(dataset, limit=FEW), dataset):
        start = time.perf_counter()
        calispan.record(part, model, folder / "runs.zarr", overwrite=True, **options)
        seconds.append(time.perf_counter() - start)
    return (seconds[1] - seconds[0]) / (len(dataset) - FEW)


def per_sample(name, rounds, folder):
    path, data = WORKLOADS[name]()
    model = calispan.load_model(path)
    dataset = calispan.open_dataset(data, model)
    chosen = dataset.samples[:: -(-len(dataset) // IN_MEMORY)]
    samples = [sample.tensors for sample in dataset.chunk(chosen).load()]
    settings = bare_settings(path)

    def limit_now():
        return min(bare_seconds(runners, samples) for runners in settings)

    limit_now()
    for options in JOBS.values():  # Imports and compiles what each needs.
        calispan.record(
            calispan.open_dataset(dataset, limit=FEW),
            model,
            folder / "runs.zarr",
            overwrite=True,
            **options,
        )
    ratios, limits = {job: [] for job in JOBS}, [limit_now()]
    for _ in range(rounds):
        for job, options in JOBS.items():
            ours = our_seconds(model, dataset, options, folder)
            limits.append(limit_now())
            ratios[job].append(np.mean(limits[-2:]) / ours)
    limit = f"{1000 * statistics.median(limits):.2f}"
    return {
        "workload": name,
        "limit, ms": limit,
        **{job: harness.with_spread(x) for job, x in ratios.items()},
    }


def start_up(name, rounds, folder):
    model, data = WORKLOADS[name]()
    bare = ["-c", "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])", model]
    ours = ["-m", "calispan", "record", data, "--model", model, "--limit", 2, "-o", "runs.bin"]
    theirs, own = harness.interleave(
        {folder / "bare": bare, folder / "ours": ours}, rounds
    ).values()
    times = harness.with_spread(np.divide(own.seconds, theirs.seconds))
    return f"Start-up of {name}: {own.median:.2f} s against {theirs.median:.2f} s, {times} times"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", calispan.CalispanWarning)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads or WORKLOADS:
            rows.append(per_sample(name, arguments.rounds, Path(scratch)))
            print(rows[-1], flush=True)
            if name in ("resnet18", "minilm_64"):
                print(start_up(name, arguments.rounds, Path(scratch)), flush=True)
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
