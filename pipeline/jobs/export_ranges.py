"""Hand ranges to a quantizer, in its own format."""

import hashlib
from dataclasses import replace

import numpy as np

from calispan.pipeline.execution.job import token_of
from calispan.pipeline.publishing.outputs import PathArg, job_inputs, require_suffix
from calispan.pipeline.publishing.publication import open_files
from calispan.tasks.backends import FORMATS, prepare, read_graph, with_content, writer_for
from calispan.tasks.core.ranges import Ranges, unusable
from calispan.tasks.formats import ranges_json
from calispan.tasks.formats.matching import name_tensors
from calispan.tasks.frontends import ModelLike, load_model
from calispan.tasks.inference.rewrites import check_on_made_up_inputs
from calispan.tasks.methods.carrying import with_added_tensors, with_symmetric_weights
from calispan.tasks.methods.masks import with_stand_ins
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.models.subgraphs import subgraph_names, unentered_subgraphs
from calispan.tasks.statistics.extremes import blank_runs
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import CalispanError, listing, log, one_of, warn
from calispan.tasks.support.python_terms import public
from calispan.tasks.targets import choose_target

_TARGETS = dict.fromkeys(["json", *(to for targets in FORMATS.values() for to in targets)])
_QUANTIZERS = [to for to in _TARGETS if to not in ("json", "model")]
_UNPACKING = ("dequantize", "densify")
_OTHER_FORMATS = ("bin", "ommd", "h5", "hdf5", "zarr", "onnx", "csv", "tsv", "xlsx", "html", "npy")


@public
def export_ranges(
    ranges: Ranges,
    output: PathArg,
    model: ModelLike | None = None,
    *,
    to: str | None = None,
    float_model: PathArg | None = None,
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
        float_model: For the last two, also write the model there, in a form that the quantizer
            gets right: with float16 weights widened, or on an operator set that has int16.
        overwrite: Replace an existing output.
        profile_data: Also give a model's copy ONE's tables of where each operator came from.
    """
    suffix = as_path(output).suffix.lower().lstrip(".")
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
    if float_model is not None and not (loaded and to in _QUANTIZERS):
        raise CalispanError(f"--float-model needs --model, and --to {' or '.join(_QUANTIZERS)}.")
    if to != "json":
        _check_complete(ranges, loaded, to)
    paths, contents = [output], []
    if loaded and to in _QUANTIZERS:
        prepared = _prepared(loaded, float_model is not None)
        if float_model is not None:
            require_suffix(float_model, (f".{loaded.format}",), "the model keeps its format")
            check_on_made_up_inputs(with_content(loaded), prepared)
            paths, contents = [output, float_model], [prepared.content]
        ranges = _for_quantizer(ranges, with_content(loaded), prepared, float_model is not None)
    contents.insert(0, _encode(ranges, loaded, to, profile_data))
    job = token_of(*(hashlib.sha256(content).digest() for content in contents))
    with open_files(paths, overwrite, list(job_inputs(None, loaded)), job) as publish:
        publish({as_path(x): [content] for x, content in zip(paths, contents, strict=True)})


def _check_complete(ranges: Ranges, model: Model | None, to: str) -> None:
    """Refuse ranges from which that quantizer would make a wrong model, or none."""
    inputs = [
        i for i, t in enumerate(ranges.tensors) if t.key.kind == "input" and not t.key.subgraph
    ]
    flags, all_floats = ranges.flags, not model or len(inputs) == len(model.inputs)
    blank = all(flags[i] == "zero-width" and i not in ranges.corrected for i in inputs)
    if model and inputs and blank and all_floats:
        raise CalispanError(
            "Each input held only one value in all runs, so these ranges suit no real data. "
            "Check how the data was made."
        )
    if not model:
        weights = any(t.op_type.lower().startswith(_UNPACKING) for t in ranges.tensors)
        if weights or any(flags):
            raise CalispanError(
                f"--to {to} needs the model, since some of these tensors may be masks or weights, "
                "which that quantizer gets wrong. Give it with --model."
            )
        return
    missed = subgraph_names(unentered_subgraphs(ranges.tensors, ~np.isnan(ranges.minima)), model)
    if to == "onnxruntime":  # It leaves every subgraph in float.
        return
    if missed or model.caveat:
        problem = f"no sample entered {missed}." if missed else model.caveat
        remedy = "Record data that enters it, or use" if missed else "Use"
        raise CalispanError(
            f"{model.label}: {problem} That quantizer needs ranges there. {remedy} "
            "`calispan quantize`, which leaves such parts in float."
        )


def _prepared(model: Model, needed: bool) -> ModelFiles:
    """For int16, since that asks the most. A quantizer may convert the model so itself."""
    files, target = with_content(model), choose_target(model)
    try:
        return prepare(files, target.wide)
    except CalispanError:
        return prepare(files, target.scheme) if needed else files


def _for_quantizer(
    ranges: Ranges, original: ModelFiles, prepared: ModelFiles, handed_over: bool
) -> Ranges:
    graph = read_graph(original)
    ranges, masks = with_stand_ins(ranges, graph)
    if masks:
        log.info(
            f"No scale can cover an attention mask, so {listing(masks, 3)} get ranges in which it "
            "ends just below the real scores. `calispan quantize` leaves them in float instead."
        )
    if handed_over:  # There, no two tensors have the same name.
        tensors = (tensor._replace(name=graph.name_of(tensor)) for tensor in ranges.tensors)
        ranges = replace(ranges, tensors=tuple(tensors))
    else:
        biases = {graph.bias(operator) for operator in graph.operators} - {""}
        if computed := sorted(biases - graph.constants.keys()):
            raise CalispanError(
                f"{original.model.label}: a quantizer cannot use biases that are computed, as "
                f"{listing(computed, 3)} are. Add --float-model FILE, and give it that model."
            )
        ranges = with_symmetric_weights(ranges, graph)
    return with_added_tensors(ranges, read_graph(prepared), prepared.model.tensors)


def _encode(ranges: Ranges, model: Model | None, to: str, profile_data: bool) -> bytes:
    if to != "json":
        writer = writer_for(model.format if model else _formats_for(to)[0])
        loaded = with_content(model) if model else None
        return writer.export_ranges(ranges, loaded, to, profile_data)
    if missed := unentered_subgraphs(ranges.tensors, ~np.isnan(ranges.minima)):
        warn(f"No sample entered {subgraph_names(missed, model)}, so its ranges are null.")
    if lacking := unusable(ranges):
        warn(f"No range is written for {lacking}.")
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
