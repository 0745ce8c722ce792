"""One item of a Python dataset, which may be an array, a tensor, a tuple or a dictionary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.conform import choose_inputs
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError

BESIDE = "item "
"""Starts the name of what follows the inputs, in an item such as ({"x": x}, label)."""


def arrays_in(item: Any) -> dict[str, NDArray[Any]]:
    """Its numbers, by name or by place. Text, and whatever else is no array, is left out."""
    if _is_group(item) and len(item) and _holds_inputs(item[0]):  # As in (inputs, label).
        beside = {f"{BESIDE}{place}": x for place, x in enumerate(item) if place}
        return arrays_in(item[0]) | arrays_in(beside)
    parts = (
        item.items()
        if isinstance(item, Mapping)
        else enumerate(item if _is_group(item) else [item])
    )
    found = ((str(name), _as_array(value)) for name, value in parts)
    return {name: values for name, values in found if values.dtype.kind in "biuf"}


def input_names(arrays: Mapping[str, Any], model: Model | None, label: str) -> tuple[str, ...]:
    """Which of an item's arrays are inputs. A tuple's first ones are."""
    arrays = {name: x for name, x in arrays.items() if not name.startswith(BESIDE)}
    if not arrays:
        raise CalispanError(
            f"{label}: its first sample holds no numbers. Give arrays, tensors, or tuples or "
            "dictionaries of them. transform= can make them."
        )
    return (
        tuple(choose_inputs(arrays, model, label))[: len(model.inputs)] if model else tuple(arrays)
    )


def _holds_inputs(value: Any) -> bool:
    return isinstance(value, Mapping) or _is_group(value)


def _is_group(value: Any) -> bool:
    """A DataLoader gives a list of tensors where its dataset has a tuple."""
    if isinstance(value, list):
        return any(isinstance(x, Mapping) or getattr(x, "ndim", 0) for x in value)
    return isinstance(value, tuple)


def _as_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError:  # Lists of unequal length.
        return np.zeros(0, object)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
