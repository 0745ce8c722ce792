"""Subgraphs that no sample entered. Their tensors have no ranges, and that is no fault."""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import listing


def unentered(tensors: Sequence[Tensor], observed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marks what lies in such a subgraph. `observed` has tensors along its last axis."""
    numbers, found = np.array([t.key.subgraph for t in tensors]), np.zeros(observed.shape, bool)
    for number in np.unique(numbers) if numbers.any() else ():
        own = numbers == number
        found[..., own] = ~observed[..., own].any(axis=-1, keepdims=True)
    return found


def unentered_subgraphs(tensors: Sequence[Tensor], observed: NDArray[np.bool_]) -> set[int]:
    """`observed` has an entry for each tensor, or a row of them for each run."""
    ever = np.asarray(np.atleast_2d(observed).any(axis=0))
    return {t.key.subgraph for t in compress(tensors, unentered(tensors, ever))}


def subgraph_names(numbers: Iterable[int], model: Model | None) -> str:
    known = {each.number: each for each in model.subgraphs} if model else {}
    return listing((known.get(number, f"subgraph {number}") for number in sorted(numbers)), 10)
