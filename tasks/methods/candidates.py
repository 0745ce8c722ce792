"""The sets of ranges that `quantize` tries, and the operators that it leaves in float."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calispan.tasks.core.model import Model, Wiring
from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.core.runs import Runs
from calispan.tasks.methods import METHODS
from calispan.tasks.methods.estimate import estimate

Corrections = Mapping[str, tuple[float, float]]

# Exporters fill an attention mask with anything from -10,000 to minus infinity.
_MASK_VALUE = -1e4
_SHAPING = {
    *("CAST", "CONCAT", "CONCATENATION", "EXPAND", "EXPANDDIMS", "FLATTEN", "IDENTITY"),
    *("RESHAPE", "SLICE", "SQUEEZE", "STRIDEDSLICE", "TRANSPOSE", "UNSQUEEZE"),
}
_MASKING = _SHAPING | {"ADD", "BROADCASTTO", "FILL", "MUL", "SELECT", "SELECTV2", "TRILU", "WHERE"}
_SQUASHING = _SHAPING | {"LOGISTIC", "LOGSOFTMAX", "SIGMOID", "SOFTMAX"}


def left_in_float(wiring: Wiring, unfit: Collection[str]) -> set[str]:
    """The outputs of every operator that touches an attention mask or an `unfit` tensor.

    Masks are found by their constant, since data without padding never shows them.
    """
    masks = {name for name, value in wiring.scalars.items() if value <= _MASK_VALUE}
    constants = set(masks)
    for node in wiring.nodes:
        if _kind(node.op_type) in _MASKING and masks.intersection(node.inputs):
            masks.update(node.outputs)
    # Such a constant may also be just a bound, as of a Clip.
    kept = (masks | set(unfit)) - constants
    touching = (node for node in wiring.nodes if kept.intersection(node.inputs + node.outputs))
    return {name for node in touching for name in node.outputs}


def unfit_tensors(runs: Runs, corrections: Corrections) -> set[str]:
    """Those that held a mask or an infinity, or nothing, and were not corrected."""
    whole = correct(estimate(runs, "minmax"), corrections)
    unfit = ~whole.usable | (np.array(whole.flags) == "absurdly wide")
    unfit |= (runs.arrays["masked"] > 0).any(axis=0)
    return {whole.tensors[column].name for column in set(np.flatnonzero(unfit)) - whole.corrected}


def make_candidates(
    runs: Runs,
    model: Model,
    wiring: Wiring,
    method: str,
    dtype: str,
    options: Mapping[str, Any],
    corrections: Corrections,
) -> list[Ranges]:
    def by(name: str) -> Ranges:
        target = {"dtype": dtype} if "dtype" in METHODS[name] else {}
        return correct(estimate(runs, name, **target, **options), corrections)

    if method != "auto":
        return [by(method)]
    whole, *clipped = map(by, METHODS)
    ends = _end_tensors(model, wiring)
    distinct: dict[bytes, Ranges] = {}
    for ranges in (whole, *clipped, *(_mixed(ranges, whole, ends) for ranges in clipped)):
        distinct.setdefault(ranges.minima.tobytes() + ranges.maxima.tobytes(), ranges)
    return list(distinct.values())


def _end_tensors(model: Model, wiring: Wiring) -> set[str]:
    """The graph's inputs and outputs, and the logits that an output merely squashes."""
    ends = set(model.outputs)
    for node in reversed(wiring.nodes):
        if _kind(node.op_type) in _SQUASHING and ends.intersection(node.outputs):
            ends.update(node.inputs)
    return ends | {spec.name for spec in model.inputs}


def _mixed(clipped: Ranges, whole: Ranges, ends: Collection[str]) -> Ranges:
    keep = np.array([tensor.name in ends for tensor in whole.tensors]) & whole.usable
    return replace(
        clipped,
        method=f"{clipped.method}, ends whole",
        minima=np.where(keep, whole.minima, clipped.minima),
        maxima=np.where(keep, whole.maxima, clipped.maxima),
    )


def _kind(op_type: str) -> str:
    """One spelling for ONNX's and TFLite's operators."""
    return op_type.upper().replace("_", "")
