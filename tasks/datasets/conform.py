"""Check a stored tensor against the model's input, and give raw bytes their meaning."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing

_POSITIONAL = re.compile(r"(arr_)?\d+")


class MismatchError(Exception):
    """What a tensor is and what was wanted. The caller knows the file and the sample."""

    def __init__(self, found: str, wanted: str, remedy: str) -> None:
        self.found, self.wanted, self.remedy = found, wanted, remedy


def check_typed(tensor: NDArray[Any], spec: InputSpec) -> NDArray[Any]:
    if tensor.dtype != spec.dtype:
        remedy = f"Store it as {spec.dtype.name}, preprocessed as the model needs."
        raise MismatchError(f"type {tensor.dtype.name}", spec.dtype.name, remedy)
    if tensor.shape != spec.shape and not spec.accepts(tensor.shape):
        remedy = "Store it in that shape."
        raise MismatchError(f"shape {tensor.shape}", spec.shape_text, remedy)
    return tensor


def decode_raw(stored: NDArray[Any], spec: InputSpec) -> NDArray[Any]:
    if stored.dtype != np.uint8:
        remedy = "Store bytes, or remove the rawData attribute from typed data."
        raise MismatchError(f"type {stored.dtype.name}", "raw data as uint8", remedy)
    shape = list(spec.unit_shape)
    # A dynamic batch axis stays at 1: twice the bytes is more often float64 than two samples.
    free = [i for i, length in enumerate(spec.shape) if length is None and (i or len(shape) == 1)]
    if len(free) == 1 and spec.nbytes and stored.size % spec.nbytes == 0:
        shape[free[0]] = stored.size // spec.nbytes
    elif stored.size != spec.nbytes:
        wanted = f"{'a multiple of ' if len(free) == 1 else ''}{spec.nbytes} bytes for {spec}"
        remedy = "Use typed data for several dynamic axes." if free[1:] else "Write it again."
        raise MismatchError(f"{stored.size} bytes", wanted, remedy)
    return stored.reshape(-1).view(spec.dtype).reshape(shape)


def adapt(tensor: NDArray[Any], spec: InputSpec) -> NDArray[Any]:
    """Forgive what NumPy users take for granted: its default types, and a batch axis of 1.

    Anything else is returned as it is, for `check_typed` to report.
    """
    if not spec.accepts(tensor.shape):
        if spec.accepts((1, *tensor.shape)):
            tensor = tensor[np.newaxis]
        elif tensor.shape[:1] == (1,) and spec.accepts(tensor.shape[1:]):
            tensor = tensor[0, ...]
    kinds = tensor.dtype.kind + spec.dtype.kind
    if tensor.dtype != spec.dtype and kinds in ("ff", "ii", "iu", "ui", "uu"):
        with np.errstate(over="ignore"):
            converted = tensor.astype(spec.dtype)
        if kinds == "ff" or np.array_equal(converted, tensor):
            return converted
    return tensor


def choose_inputs(arrays: Mapping[str, Any], model: Model, label: str) -> Mapping[str, Any]:
    """The arrays that are the model's inputs, in its order. Others, such as labels, go."""
    for spell in (str, _short_name):
        by_name = {spell(name): name for name in arrays}
        names = [by_name.get(spell(spec.name)) for spec in model.inputs]
        if None not in names and len(set(names)) == len(names):
            return {name: arrays[name] for name in names if name is not None}
    if len(arrays) == 1:
        return arrays
    if all(map(_POSITIONAL.fullmatch, arrays)):
        return dict(sorted(arrays.items(), key=lambda item: (len(item[0]), item[0])))
    raise CalispanError(
        f"{label}: holds {listing(arrays)}, but the inputs of {model.label} are "
        f"{listing(spec.name for spec in model.inputs)}. Name the arrays after the inputs, "
        "or choose one with --group."
    )


def _short_name(name: str) -> str:
    """Converters name a signature's input "x" as the tensor "serving_default_x:0"."""
    return re.sub(r"^serving_default_|:\d+$", "", name).casefold()
