"""`record` and `quantize` on ONNX's own operator cases, and on MediaPipe's two sparse models.

python -m benchmarks.operators [NAME ...]

A case's first input is fed, and the others become constants. Its first sample is the case's own,
and the rest have the same values in another order. Every case that did not work is listed.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases
from tabulate import tabulate

import calispan
from benchmarks import mediapipe
from benchmarks.quality.deployed import opened

SAMPLES, RUINED_DB = 32, 6
SPARSE = {"pose_detection": -1, "face_detection_full_range_sparse": -1}
_NOTHING = ("nothing can be quantized", "no layer is left to quantize")


def is_float(values):
    return isinstance(values, np.ndarray) and values.dtype in (np.float16, np.float32, np.float64)


def operator_cases(folder, names):
    for case in collect_testcases():
        inputs, outputs = case.data_sets[0]
        if inputs and is_float(inputs[0]) and inputs[0].size and (not names or case.name in names):
            graph = case.model.graph
            if all(isinstance(x, np.ndarray | np.generic | onnx.TensorProto) for x in inputs):
                for value, given in zip(graph.input[1:], inputs[1:], strict=True):
                    is_stored = isinstance(given, onnx.TensorProto)
                    graph.initializer.append(
                        given if is_stored else onnx.numpy_helper.from_array(np.asarray(given))
                    )
                    graph.initializer[-1].name = value.name
                del graph.input[1:]
                onnx.save(case.model, path := folder / "case.onnx")
                x, random = inputs[0], np.random.default_rng(0)
                others = (
                    random.permutation(x.ravel()).reshape(x.shape) for _ in range(SAMPLES - 1)
                )
                wanted = {v.name: y for v, y in zip(graph.output, outputs, strict=True)}
                yield case.name, path, np.array([x, *others]), wanted


def sparse_cases(names):
    for name, black in SPARSE.items():
        if not names or name in names:
            path = mediapipe.model_file(name)
            samples = mediapipe.crops(path, black, 0, SAMPLES)[:, np.newaxis].astype(np.float32)
            outputs = calispan.load_model(path).outputs
            yield name, path, samples, dict(zip(outputs, opened(path)([samples[0]]), strict=True))


def extremes(values):
    kept = values[~np.isnan(values) & (values != -np.finfo(np.float32).max)].astype(np.float32)
    return (kept.min(), kept.max()) if kept.size else (np.nan, np.nan)


def agree(found, wanted):
    size = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max()
    return np.allclose(found, wanted, 2e-3, 2e-3 * size + 1e-7, equal_nan=True)


def recorded(path, samples, wanted, plain):
    runs = calispan.record(samples, path, workers=1)
    for (name, values), own in zip(wanted.items(), plain, strict=True):
        if is_float(values):
            tensor = runs.select(name)
            found = tensor.minima[0, 0], tensor.maxima[0, 0]
            if not agree(found, extremes(values)):
                blame = (
                    "wrong" if agree(extremes(own), extremes(values)) else "the runtime differs too"
                )
                return blame, f"{name} has {found}, not {extremes(values)}"
    return "worked", ""


def quantized(path, samples, wanted, plain):
    output = Path(tempfile.gettempdir(), f"calispan-operator{path.suffix}")
    result = calispan.quantize(samples, path, output, overwrite=True, workers=1)
    runs = opened(path), opened(output)
    exact, found = ([run([samples[i, ...]]) for i in result.scored_samples] for run in runs)
    for position, name in enumerate(wanted):
        if is_float(exact[0][position]):
            x, y = (
                np.concatenate([own[position].ravel() for own in each]).astype(float)
                for each in (exact, found)
            )
            kept = np.isfinite(x)
            if not np.square((x - y)[kept]).sum() <= np.square(x[kept]).sum() / 10 ** (
                RUINED_DB / 10
            ):
                return "wrong", f"{name} is ruined"
    return "worked", ""


def outcome(job, path, samples, wanted):
    try:
        run = opened(path)
        plain, runnable = run([samples[0, ...]]), all(run([np.asarray(x)]) for x in samples)
    except Exception:
        plain, runnable = list(wanted.values()), False
    try:
        return job(path, samples, wanted, plain)
    except calispan.CalispanError as error:
        if any(words in str(error) for words in _NOTHING):
            return "nothing to quantize", ""
        says_nothing = "blank" in str(error) and (samples == samples[0]).all()
        is_random = "every operator in float32" in str(error) and b"Dropout" in path.read_bytes()
        true = (
            not runnable
            or says_nothing
            or is_random
            or ("already quantized" in str(error) and b"Quantize" in path.read_bytes())
        )
        return ("refused with a true reason", "") if true else ("refused wrongly", str(error))
    except Exception as error:
        return "wrong", repr(error)


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    counts = {recorded: Counter(), quantized: Counter()}
    with tempfile.TemporaryDirectory() as folder:
        for cases in (operator_cases(Path(folder), sys.argv[1:]), sparse_cases(sys.argv[1:])):
            for name, *case in cases:
                for job, count in counts.items():
                    kind, why = outcome(job, *case)
                    count[kind] += 1
                    if why:
                        print(f"{name}, {job.__name__}, {kind}: {why[-300:]}", flush=True)
    kinds = sorted({kind for count in counts.values() for kind in count})
    rows = [[kind, *(count[kind] for count in counts.values())] for kind in kinds]
    print(tabulate(rows, ["", "record", "quantize"], "github"))


if __name__ == "__main__":
    main()
