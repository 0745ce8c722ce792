"""4-bit language models beside other quantizers. docs/language-models.md has the method.

python -m benchmarks.four_bit [NAME ...] [--tools TOOL ...]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tabulate import tabulate
from transformers import AutoTokenizer

import calispan
from benchmarks.four_bit import peers, texts
from benchmarks.harness import interleave
from tests.decoders import divergence, predictions, stepped

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
_STEPS = (64, 124, 125, 126, 127, 128)  # A prompt, more text onto its cache, and single tokens.


def seconds_per_token(paths, ids):
    """The median of 32 tokens after a prompt of 64, in the best of three tries."""
    found = np.zeros((3, len(paths)))
    for place, path in enumerate(paths):
        session = onnxruntime.InferenceSession(path)
        for turn in range(len(found)):
            times = [time.perf_counter() for _ in stepped(session, ids, range(64, 97))]
            found[turn, place] = np.median(np.diff(times))
    return found.min(axis=0)


def measure(name, tools, folder):
    model = calispan.load_model(f"hf:{name}")
    (lines, ids), *scored = texts.passages(AutoTokenizer.from_pretrained(model.home))
    (folder / "text.txt").write_text("\n".join(lines))
    np.save(folder / "ids.npy", ids)
    ours = [
        "-m",
        "calispan",
        "quantize",
        folder / "text.txt",
        "--model",
        f"hf:{name}",
        "-o",
        "q.onnx",
    ]
    commands = {
        x: [peers.__file__, x, folder / "ids.npy", model.path, "q.onnx"] for x in peers.TOOLS
    }
    commands["calispan"] = [*ours, "--weight-bits", 4, "--max-length", texts.TOKENS]
    rows, unseen = {model.path: {"tool": "float"}}, np.vstack([x for _, x in scored])
    wanted = predictions(model.path, unseen, lambda _: _STEPS, threads=0)
    for tool in tools:
        try:
            (cost,) = interleave({folder / tool: commands[tool]}, 1).values()
            found = predictions(
                path := folder / tool / "q.onnx", unseen, lambda _: _STEPS, threads=0
            )
        except Exception as error:  # A peer may not take the model, or may write a broken one.
            print(f"{name}, {tool}: {str(error)[-600:]}", file=sys.stderr)
            continue
        kinds = {"KL, help": slice(texts.SCORED), "KL, licences": slice(texts.SCORED, None)}
        rows[path] = {
            "tool": tool,
            **{x: divergence(wanted[y], found[y]) for x, y in kinds.items()},
        }
        rows[path] |= {
            "MB": path.stat().st_size / 1e6,
            "seconds": cost.median,
            "peak MB": cost.peak_mb,
        }
        print(json.dumps([name, rows[path]]), flush=True)
    for row, seconds in zip(rows.values(), seconds_per_token(rows, unseen[0]), strict=True):
        row["ms a token"] = 1000 * seconds
    print(name, tabulate(rows.values(), "keys", "github", floatfmt=".4g"), sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument(
        "--tools", nargs="+", default=["calispan", "nncf", "ort_nearest", "ort_k_quant"]
    )
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, arguments.tools, Path(folder))


if __name__ == "__main__":
    main()
