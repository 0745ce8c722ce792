"""`quantize`, with no flag, on public models of many kinds. docs/quality.md has the method.

python -m benchmarks.sweep [MODEL ...] [--keep FOLDER]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import calispan
from benchmarks.quality import deployed
from benchmarks.sweep.catalogue import MODELS
from benchmarks.workloads import cached, write_samples
from calispan.tasks.backends import with_content
from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert.editor import GraphEditor
from calispan.tasks.backends.litert.weights import load_tree, unpack_weights

_GIVEN, _UNSEEN = 128, 48
_LEAST_INTEGER, _MOST_SIZE = 0.85, 0.4


def data(name, count, seed):
    def write(path):
        write_samples(path, MODELS[name].samples(count, seed))

    return cached(f"sweep-{name}-{seed}.h5", write)


def float32_size(model):
    """A .tflite may store its weights as float16, or sparse."""
    if model.suffix == ".onnx":
        return model.stat().st_size
    tree = load_tree(with_content(calispan.load_model(model)))
    unpack_weights(tree)
    GraphEditor(tree).drop_unused()
    return len(flatbuffer.serialise(tree))


def printed(log, *arguments):
    command = [sys.executable, "-m", "calispan", *map(str, arguments), "--json"]
    with log.open("w") as errors:
        found = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True).stdout
    log.with_suffix(".json").write_text(found)
    return json.loads(found)


def measure(name, folder):
    model, given, unseen = MODELS[name].file(), data(name, _GIVEN, 0), data(name, _UNSEEN, 1)
    output, row = folder / f"{name}{model.suffix}", {"model": name, "kind": MODELS[name].kind}
    start, shared = time.perf_counter(), ("--model", model, "--overwrite")
    made = printed(folder / f"{name}.log", "quantize", given, *shared, "-o", output)
    seconds = time.perf_counter() - start
    if made["status"] != "ok":
        print(f"{name}: {made}", file=sys.stderr)
        return row | {"meets": False}
    found = printed(
        folder / f"{name}-unseen.log", "compare", unseen, *shared, "--quantized", output
    )
    wholes = [part["sqnr_db"] for part in found["parts"] if part["part"] == "whole"]
    (first,) = calispan.open_dataset(unseen).chunk([0]).load()
    inputs = zip(first.tensors, calispan.load_model(model).inputs, strict=True)
    sample = [values if spec.shape else values.reshape(()) for values, spec in inputs]
    share, size = made["integer_multiply_adds"], made["size"] / float32_size(model)
    return row | {
        "dB": min(float("inf") if x is None else float(x) for x in wholes),
        "poor": found["status"] != "ok",
        "integer": share,
        "size": size,
        "speed": deployed.speeds(map(deployed.opened, (model, output)), sample)[0],
        "seconds": round(seconds),
        "meets": found["status"] == "ok" and share >= _LEAST_INTEGER and size < _MOST_SIZE,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"Of {', '.join(MODELS)}.")
    parser.add_argument("--keep", type=Path, help="A folder for the models and what was printed.")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models or MODELS:
            rows.append(measure(name, arguments.keep or Path(scratch)))
            print(json.dumps(rows[-1]), flush=True)
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    print(f"{sum(row['meets'] for row in rows)} of {len(rows)} meet all three aims.")


if __name__ == "__main__":
    main()
