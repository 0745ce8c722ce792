"""Each method and auto beside the quantizer's own calibration, by output SQNR.

    python -m benchmarks.quality [--resnet8 FILE] [--vww96 FILE] [--dtype int16]

The files are MLPerf Tiny's float models. All rows of a model share the quantizer's settings, so
they differ only in calibration. Scores come from samples that were not given to any of them.
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
from tabulate import tabulate

import calispan
from benchmarks import pretrained
from calispan.pipeline.execution.executor import execute
from calispan.pipeline.execution.local import Local
from calispan.pipeline.jobs.compare import scoring_job
from calispan.pipeline.jobs.quantize import prepare
from calispan.tasks.backends import read_graph, with_content
from calispan.tasks.backends.litert import flatbuffer
from calispan.tasks.backends.litert import quantizer as ai_edge
from calispan.tasks.backends.onnx import quantizer as onnx_runtime
from calispan.tasks.core.precision import Precision
from calispan.tasks.methods import METHODS
from calispan.tasks.methods.candidates import left_in_float

GIVEN, SCORED = 500, 500


def pixels(values):
    return values


def unit(values):
    return values / 255


def with_signature(path):
    """ai-edge-quantizer calibrates only through a signature, which MLPerf Tiny's models lack."""
    tree = flatbuffer.parse(path.read_bytes(), str(path))
    graph = tree.subgraphs[0]
    inputs, outputs = (
        [flatbuffer.schema.TensorMapT(graph.tensors[index].name, index) for index in indices]
        for indices in (graph.inputs, graph.outputs)
    )
    tree.signatureDefs = [flatbuffer.schema.SignatureDefT(inputs, outputs, "serving_default")]
    return flatbuffer.serialise(tree)


def saved(loaded, path):
    path.write_bytes(loaded.content)
    return path


def own_calibration(data, model, dtype, path):
    prepared = prepare(calispan.load_model(model), dtype)
    model = calispan.load_model(saved(prepared, path.with_stem("prepared")))
    names = [spec.name for spec in model.inputs]
    feeds = [dict(zip(names, s.tensors, strict=True)) for s in calispan.open_dataset(data).load()]
    if model.format == "onnx":
        remaining = iter(feeds)
        reader = type("Reader", (), {"get_next": lambda _: next(remaining, None)})()
        masks = frozenset(left_in_float(read_graph(with_content(model)), ()))
        precision = Precision(dtype, onnx_runtime.weight_bits(dtype)[0], masks)
        settings = onnx_runtime.settings(with_content(model), precision)
        onnx_runtime.quantization.quantize_static(model.path, path, reader, **settings)
    else:
        tool = ai_edge.configured(with_signature(model.path), Precision(dtype))
        found = tool.calibrate({"serving_default": feeds}, num_threads=2)
        path.write_bytes(tool.quantize(found, enable_progress_report=False).quantized_model)


def measure(model, given, scored, dtype, folder):
    paths = {name: folder / f"{name}{model.suffix}" for name in ("own", *METHODS, "auto")}
    own_calibration(given, model, dtype, paths["own"])
    for method in (*METHODS, "auto"):
        result = calispan.quantize(given, model, paths[method], method=method, dtype=dtype)
    reference, models = calispan.load_model(model), list(map(calispan.load_model, paths.values()))
    where = Local("threads", 2)
    job = scoring_job(calispan.open_dataset(scored, reference), reference, models, where)
    scores = execute(job, where)
    row = {name: found.sqnr_db for name, found in zip(paths, scores, strict=True)}
    return row | {
        "auto chose": result.method,
        "over own": row["auto"] - row["own"],
        "over best": row["auto"] - max(row[method] for method in METHODS),
    }


def workloads(arguments):
    def photos(prepare, size):
        return [pretrained.photos(prepare, size, n, seed) for seed, n in enumerate((GIVEN, SCORED))]

    if arguments.resnet8:
        yield "ResNet-8", arguments.resnet8, *photos(pixels, 32)
    if arguments.vww96:
        yield "MobileNet 96", arguments.vww96, *photos(unit, 96)
    yield "ResNet-18, ONNX", pretrained.resnet18(), *photos(pretrained.imagenet, 224)
    sentences = pretrained.sentences(0, GIVEN), pretrained.sentences(GIVEN, GIVEN + SCORED)
    yield "MiniLM, ONNX", pretrained.minilm(), *sentences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet8", type=Path)
    parser.add_argument("--vww96", type=Path)
    parser.add_argument("--dtype", default="int8")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = []
    for name, *files in workloads(arguments):
        with tempfile.TemporaryDirectory() as folder:
            rows.append({"model": name, **measure(*files, arguments.dtype, Path(folder))})
        print(f"{name}: auto chose {rows[-1]['auto chose']}", flush=True)
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
    print(f"auto over own, on average: {np.mean([row['over own'] for row in rows]):.2f} dB")


if __name__ == "__main__":
    main()
