"""Hand ranges to a quantizer, in its own format."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs
from calispan.pipeline.publishing.publish import publish_one
from calispan.tasks.backends import FORMATS, ModelLike, backend_for, load_model, with_content
from calispan.tasks.core.errors import CalispanError, one_of, warn
from calispan.tasks.core.model import Model
from calispan.tasks.core.ranges import Ranges, unusable
from calispan.tasks.formats import ranges_json
from calispan.tasks.formats.matching import name_tensors
from calispan.tasks.statistics.extremes import blank_runs

_TARGETS = dict.fromkeys(["json", *(to for targets in FORMATS.values() for to in targets)])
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
    """Write ranges for a quantizer.

    Args:
        ranges: What `estimate_ranges` or `read_ranges` gave.
        output: The file to write.
        model: The recorded model. It is needed for "model", and where the ranges have no names.
        to: "json", "model" (a copy of it, with the ranges inside), "onnxruntime" or
            "ai-edge-quantizer". By default, a .circle or .tflite output is a model, and any
            other is JSON.
        overwrite: Replace an existing output.
        profile_data: Also give a model's copy ONE's tables of where each operator came from.
    """
    suffix = Path(output).suffix.lower().lstrip(".")
    to = to or ("model" if suffix in _formats_for("model") else "json")
    one_of("to", to, _TARGETS)
    loaded = None if model is None else load_model(model)
    if suffix in _OTHER_FORMATS or (
        suffix in _formats_for("model") and (to != "model" or (loaded and loaded.format != suffix))
    ):
        raise CalispanError(
            f"{output}: --to {to} does not write a .{suffix} file. Use another name."
        )
    if loaded:
        ranges = _for_model(ranges, loaded, to)
    elif to == "model" or (to != "json" and not all(t.op_type for t in ranges.tensors)):
        raise CalispanError(f"--to {to} needs the model that was recorded. Give it with --model.")
    target = checked_output(output, overwrite, job_inputs(None, loaded))
    content = _encode(ranges, loaded, to, profile_data)
    publish_one(target, lambda path: path.write_bytes(content))


def _encode(ranges: Ranges, model: Model | None, to: str, profile_data: bool) -> bytes:
    if to != "json":
        backend = backend_for(model.format if model else _formats_for(to)[0])
        loaded = with_content(model) if model else None
        return backend.export_ranges(ranges, loaded, to, profile_data)
    if not ranges.usable.all():
        warn(f"No range is written for {unusable(ranges)}.")
    return ranges_json.encode(ranges)


def _formats_for(to: str) -> list[str]:
    return [name for name, targets in FORMATS.items() if to in ("json", *targets)]


def _for_model(ranges: Ranges, model: Model, to: str) -> Ranges:
    """The same ranges under the model's own list of tensors, if they are that model's."""
    if model.format not in _formats_for(to):
        others = " or ".join(["json", *FORMATS[model.format]])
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
