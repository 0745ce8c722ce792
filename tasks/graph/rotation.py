"""Hadamard rotations, which mix each group of neighbouring channels and keep their total power."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Kind
from calispan.tasks.graph.layers import Tunable
from calispan.tasks.support.blas import one_thread

GROUP_SIZES = (32, 16, 8)
# A rotation runs in float, so the layers after it must do at least this many times its work.
_TIMES_THE_WORK = 24


def rotatable(layers: Iterable[Tunable]) -> dict[str, int]:
    """The tensors that only large matrix products read, each with the size of its groups."""
    readers = defaultdict(list)
    for layer in layers:
        readers[layer.source].append(layer)
    found = {}
    for name, own in readers.items():
        if all(x.operator.kind is Kind.PRODUCT and x.patches.axis == -1 for x in own):
            width, most = own[0].patches.group_width, sum(x.outputs for x in own) / _TIMES_THE_WORK
            found[name] = next((x for x in GROUP_SIZES if x <= most and not width % x), 0)
    return {name: size for name, size in found.items() if size}


@cache
def hadamard(size: int) -> NDArray[np.float32]:
    """Sylvester's, scaled to be its own inverse."""
    signs = (-1.0) ** np.bitwise_count(np.bitwise_and.outer(range(size), range(size)))
    return np.asarray(signs / np.sqrt(size), np.float32)


def rotated(values: NDArray[Any], size: int) -> NDArray[Any]:
    """Along the last axis."""
    with one_thread():
        return np.asarray(values.reshape(-1, size) @ hadamard(size)).reshape(values.shape)
