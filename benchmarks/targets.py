"""What `--target` gives on real models. docs/targets.md has the method.

python -m benchmarks.targets [--resnet8 FILE] [--vww96 FILE] [--face FILE] [--pose] [--cpu] [--npu]
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from tabulate import tabulate

import calispan
from benchmarks.quality import deployed
from benchmarks.quality.__main__ import TFLITE, case
from benchmarks.sweep.catalogue import MODELS
from calispan.tasks.support.processor import has_int8_products
from tests.toolchains import accepted_by


def pieces(path):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    return [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE")


def for_the_cpu(model, given, unseen, output):
    """Without VNNI, the second row shows what a processor that has it would get."""
    for dtype in [None] if has_int8_products() else [None, "int8"]:
        result = calispan.quantize(given, model, output, target="cpu", dtype=dtype, overwrite=True)
        (found,) = deployed.judged(model, [output], [[x] for x in unseen], causal=False)
        yield {
            "dtype": dtype or "default",
            "dB": found["dB"],
            "speed": found["speed"],
            "int8 weights": result.integer_weights,
            "int8 work": result.integer_multiply_adds,
            "pieces": f"{pieces(output)} (float: {pieces(model)})",
        }


def for_an_npu(model, given, unseen, output):
    exact = deployed.opened(model)
    wanted = np.array([exact([x])[0] for x in unseen])
    for dtype in ("int8", "int16"):
        options = {"dtype": dtype, "overwrite": True}
        compiled = calispan.quantize(given, model, output, target="ethos-u", **options)
        accepted_by("ethos-u", output, ())
        result = calispan.quantize(given, model, output, target="tflite-micro", **options)
        (first, last), limits = result.io, np.iinfo(dtype)
        steps = np.rint(unseen / first["scale"]) + first["zero_point"]
        found = accepted_by(
            "tflite-micro", output, steps.clip(limits.min, limits.max).astype(dtype)
        )
        noise = wanted - (found.astype(float) - last["zero_point"]) * last["scale"]
        yield {
            "dtype": dtype,
            "calispan dB": calispan.compare(
                unseen, model, output, target="tflite-micro"
            ).scores.sqnr_db,
            "TFLite Micro dB": 10 * np.log10(np.sum(wanted**2) / np.sum(noise**2)),
            "Vela": compiled.check["summary"].partition("expects ")[2],
            "arena": result.check["summary"].partition("takes ")[2],
        }


def cases(arguments):
    for name in filter(vars(arguments).get, TFLITE):
        model, samples_for = case(name, arguments)
        yield name, model, *(np.array(inputs[0]) for inputs in samples_for(0))
    if arguments.pose:
        pose = MODELS["pose-landmarks"]
        drawn = (pose.samples(*each) for each in ((128, 0), (48, 1)))
        yield "pose", pose.file(), *(np.array([x for (x,) in each]) for each in drawn)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in TFLITE:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE")
    parser.add_argument("--pose", action="store_true", help="MediaPipe's pose landmarks too.")
    parser.add_argument("--cpu", action="append_const", dest="parts", const=for_the_cpu)
    parser.add_argument("--npu", action="append_const", dest="parts", const=for_an_npu)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", calispan.CalispanWarning)
    for part in arguments.parts or (for_the_cpu, for_an_npu):
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            for name, *given in cases(arguments):
                for row in part(*given, Path(folder, "q.tflite")):
                    rows.append({"model": name, **row})
                    print(json.dumps(rows[-1]), flush=True)
        print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
