"""Hand ranges to a quantizer, in its own format."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import ModelLike, load_model, read_content
from calispan.tasks.backends.litert import calibration_results as ai_edge_json
from calispan.tasks.backends.onnx import calibration_cache as onnxruntime_cache
from calispan.tasks.core.errors import CalispanError, one_of, warn
from calispan.tasks.core.model import Model
from calispan.tasks.core.ranges import Ranges, check_usable, unusable
from calispan.tasks.core.runs import blank_runs
from calispan.tasks.formats import ranges_json
from calispan.tasks.formats.matching import name_tensors

# The model formats that each target serves.
TARGETS = {
    "json": ("tflite", "circle", "onnx"),
    "model": ("tflite", "circle"),
    "onnxruntime": ("onnx",),
    "ai-edge-quantizer": ("tflite",),
}
_OTHER_FORMATS = ("bin", "ommd", "h5", "hdf5", "zarr", "onnx", "csv", "tsv", "xlsx", "html", "npy")


def export_ranges(
    ranges: Ranges,
    output: PathArg,
    model: ModelLike | None = None,
    *,
    to: str | None = None,
    overwrite: bool = False,
    profile_data: bool = False,
) -> None:
    """Write ranges as "json", into a copy of the "model", or for "onnxruntime" or
    "ai-edge-quantizer". By default, a .circle or .tflite output is a model and any other JSON.

    `profile_data` also gives a model copy ONE's tables of where each operator came from.
    """
    suffix = Path(output).suffix.lower().lstrip(".")
    to = to or ("model" if suffix in TARGETS["model"] else "json")
    one_of("to", to, TARGETS)
    loaded = None if model is None else load_model(model)
    if suffix in _OTHER_FORMATS or (
        suffix in TARGETS["model"] and (to != "model" or (loaded and loaded.format != suffix))
    ):
        raise CalispanError(
            f"{output}: --to {to} does not write a .{suffix} file. Use another name."
        )
    if loaded:
        ranges = _for_model(ranges, loaded, to)
    elif to == "model" or (to != "json" and not all(t.op_type for t in ranges.tensors)):
        raise CalispanError(f"--to {to} needs the model that was recorded. Give it with --model.")
    target = checked_output(output, overwrite, job_inputs(None, loaded))
    content = encode_ranges(ranges, loaded, to, profile_data)
    publish_one(target, lambda path: path.write_bytes(content))


def encode_ranges(
    ranges: Ranges, model: Model | None, to: str, profile_data: bool = False
) -> bytes:
    if to == "model" and model:
        from calispan.tasks.backends.litert.embedded import embed, with_profile_tables

        check_usable(ranges, True, "ONE's quantizer")
        content = embed(ranges, read_content(model), model.label)
        return with_profile_tables(content, model.label) if profile_data else content
    if to == "ai-edge-quantizer":
        check_usable(ranges, True, to)
        return ai_edge_json.encode(ranges)
    if not ranges.usable.all():
        if to == "onnxruntime":
            needed = onnxruntime_cache.needed(ranges, model) if model else True
            check_usable(ranges, needed, "ONNX Runtime's quantizer")
        warn(f"No range is written for {unusable(ranges)}.")
    return onnxruntime_cache.encode(ranges) if to == "onnxruntime" else ranges_json.encode(ranges)


def _for_model(ranges: Ranges, model: Model, to: str) -> Ranges:
    """The same ranges under the model's own list of tensors, if they are that model's."""
    if model.format not in TARGETS[to]:
        others = " or ".join(name for name in TARGETS if model.format in TARGETS[name])
        raise CalispanError(
            f"{model.label}: --to {to} is not for {model.format}. Use --to {others}."
        )
    if model.caveat and to != "json":
        warn(f"{model.label}: {model.caveat} Those tensors get no range.")
    runs = blank_runs(ranges.tensors, [0], model_digest=ranges.model_digest)
    runs.minima[0], runs.maxima[0] = ranges.minima, ranges.maxima
    runs = name_tensors(runs, "the ranges", model)
    keys = {ranges.tensors[column].key for column in ranges.corrected}
    corrected = frozenset(np.flatnonzero([t.key in keys for t in model.tensors]).tolist())
    return replace(
        ranges,
        tensors=model.tensors,
        minima=runs.minima[0],
        maxima=runs.maxima[0],
        corrected=corrected,
    )
