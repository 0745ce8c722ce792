"""ONE's Pack operator: tensors of one shape and type, stacked along a new axis."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calispan.tasks.support.errors import CalispanError


def pack(tensors: Iterable[ArrayLike], axis: int = 0) -> NDArray[Any]:
    """Stack like `numpy.stack`, but refuse mixed types instead of promoting them.

    Args:
        tensors: At least one, all of one shape and type.
        axis: Where the new axis goes.
    """
    arrays = [np.asarray(tensor) for tensor in tensors]
    if not arrays:
        raise CalispanError("Pack needs at least one tensor.")
    shape, dtype = arrays[0].shape, arrays[0].dtype.newbyteorder("=")
    for position, array in enumerate(arrays):
        if array.shape != shape or (array.dtype != dtype and array.dtype.name != dtype.name):
            raise CalispanError(
                f"Cannot pack tensor {position}, {array.dtype.name} {array.shape}, with tensor 0, "
                f"{dtype.name} {shape}. All need one shape and type."
            )
    return np.stack(arrays, axis=pack_axis(axis, len(shape)), dtype=dtype)


def pack_axis(axis: int, rank: int) -> int:
    """The position of the new axis when packing tensors of this rank."""
    if not -rank - 1 <= axis <= rank:
        raise CalispanError(
            f"Cannot pack tensors of rank {rank} on axis {axis}. Use {-rank - 1} to {rank}."
        )
    return axis % (rank + 1)
