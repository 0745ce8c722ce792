"""`auto` beside other quantizers: score, size, speed and cost. docs/quality.md has the method.

python -m benchmarks.quality [MODEL ...] [--floor] [--resnet8 FILE] [--vww96 FILE] [--face FILE]
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks import pretrained
from benchmarks.harness import interleave
from benchmarks.quality import deployed, peers, samples
from benchmarks.quality.exports import MODELS, PIXELS, exported
from benchmarks.workloads import write_samples

# How each .tflite model takes pixels, and how many on a side.
TFLITE = {
    "resnet8": (lambda x: x, 32),
    "vww96": (lambda x: x / 255, 96),
    "face": (lambda x: x / 127.5 - 1, 128),
}
_ONNX = (*MODELS, "resnet18")


def case(name, arguments):
    """The float model, and a function from a seed to its samples."""
    if name in TFLITE:
        return getattr(arguments, name).resolve(), partial(samples.photographs, *TFLITE[name])
    if name == "resnet18":
        return pretrained.resnet18(), partial(samples.photographs, pretrained.imagenet, 224)
    if name == "dinov2":
        return exported(name), partial(samples.photographs, pretrained.imagenet, PIXELS)
    return exported(name), partial(samples.texts, name)


def commands(model, given, folder):
    write_samples(folder / "data.h5", zip(*given, strict=True))
    np.savez(folder / "data.npz", *given)
    output = f"int8{model.suffix}"
    ours = ["calispan", "quantize", folder / "data.h5", "--model", model, "-o", output, "--json"]
    return {"calispan": ["-m", *ours]} | {
        tool.__name__: [peers.__file__, tool.__name__, folder / "data.npz", model, output]
        for tool in peers.TOOLS[model.suffix]
    }


def printed(folder):
    log = (folder / "log").read_text()
    return json.JSONDecoder().raw_decode(log, log.index("{\n"))[0]


def with_floor(command, folder, plain_seconds):
    try:
        (cost,) = interleave({folder: command}, 1).values()
    except Exception as error:  # No model may reach it.
        print(f"--min-sqnr: {str(error)[-300:]}", file=sys.stderr)
        return {}
    work = printed(folder)["integer_multiply_adds"]
    return {"floor's time": cost.median / plain_seconds, "floor's int8 work": work}


def measure(name, model, given, unseen, tools, folder, floor):
    rows, files, lines = {}, {}, commands(model, given, folder)
    for tool, command in lines.items():
        if tools and tool not in tools:
            continue
        try:
            (cost,) = interleave({folder / tool: command}, 1).values()
            deployed.opened(path := folder / tool / f"int8{model.suffix}")
        except Exception as error:  # A peer may not take the model, or may write a broken one.
            print(f"{name}, {tool}: {str(error)[-300:]}", file=sys.stderr)
            continue
        files[tool], size = path, path.stat().st_size / model.stat().st_size
        rows[tool] = {"size": size, "seconds": cost.median, "peak MB": cost.peak_mb}
    if "calispan" in rows:
        report = printed(folder / "calispan")
        rows["calispan"]["int8 weights"] = report["integer_weights"]
        rows["calispan"]["int8 work"] = report["integer_multiply_adds"]
        if floor:
            line = [*lines["calispan"], "--min-sqnr", round(report["sqnr_db"] + 3, 1)]
            rows["calispan"] |= with_floor(line, folder / "floor", rows["calispan"]["seconds"])
    scored = list(zip(*unseen, strict=True))
    found = deployed.judged(model, files.values(), scored, causal=name == "distilgpt2")
    return {tool: own | rows[tool] for tool, own in zip(rows, found, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"Of {', '.join((*_ONNX, *TFLITE))}.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tools", nargs="+")
    parser.add_argument("--floor", action="store_true", help="Also time --min-sqnr 3 dB higher.")
    for name in TFLITE:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    arguments, results = parser.parse_args(), defaultdict(list)
    for name in arguments.models or (*_ONNX, *(x for x in TFLITE if getattr(arguments, x))):
        model, samples_for = case(name, arguments)
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                found = measure(
                    name, model, *samples_for(seed), arguments.tools, Path(folder), arguments.floor
                )
            for tool, row in found.items():
                results[name, tool].append({x: y for x, y in row.items() if y is not None})
                print(json.dumps([name, tool, seed, row]), flush=True)
    means = [
        {"model": name, "tool": tool, **{x: np.mean([row[x] for row in rows]) for x in rows[0]}}
        for (name, tool), rows in results.items()
    ]
    print(tabulate(means, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
