"""Whether data says anything. Blank or repeated samples score well against themselves."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.support.errors import CheckFailedError

_MOST_READ, _FEWEST_PIXELS, _MOST_COLOURS = 8192, 16, 4


def distinct_samples(dataset: Dataset, enough: int) -> list[int]:
    """Up to `enough` that are not blank and differ from each other. Data with none is refused."""
    found: dict[bytes, int] = {}
    # A few from all over are nearly always enough.
    for most in (2 * enough, _MOST_READ):
        some = replace(dataset, samples=dataset.samples[:: -(-len(dataset) // most)])
        blank = 0
        for index, sample in zip(some.samples, some.load(), strict=True):
            large = [tensor for tensor in sample.tensors if tensor.size > 1]
            if large and all(map(_is_blank, large)):
                blank += 1
            else:
                digests = (hashlib.sha1(x.tobytes(), usedforsecurity=False) for x in sample.tensors)
                found.setdefault(b"".join(x.digest() for x in digests), index)
            if len(found) == enough:
                return sorted(found.values())
        if len(some) == len(dataset):
            break
    if len(found) < min(2, len(dataset)) or 2 * blank > len(some):
        problem = "all samples are the same, or blank" if found else "each sample is blank"
        problem = (
            f"most samples are blank, and only {len(found)} others differ"
            if len(found) > 1
            else problem
        )
        raise CheckFailedError(
            f"{dataset.source.label}: {problem}, so no range or score from it would hold for "
            "real data. Check how the data was made, or give other data."
        )
    return sorted(found.values())


def _is_blank(tensor: NDArray[Any]) -> bool:
    """One value throughout, or one colour."""
    tensor = np.nan_to_num(tensor.squeeze())
    axes = [
        x for x in {0, tensor.ndim - 1} if tensor.ndim == 3 and tensor.shape[x] <= _MOST_COLOURS
    ]
    tables = [np.moveaxis(tensor, x, -1).reshape(-1, tensor.shape[x]) for x in axes]
    tables = [tensor.reshape(-1, 1), *(x for x in tables if len(x) >= _FEWEST_PIXELS)]
    return any((table == table[0]).all() for table in tables)
