"""Choose samples with --limit and --exclude."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.errors import CalispanError, at_least

Indices = str | Iterable[int]
_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def parse_indices(indices: Indices) -> list[range]:
    """Read "3,17,40-45". A span includes both of its ends."""
    if not isinstance(indices, str):
        return [range(index, index + 1) for index in indices]
    spans = []
    for part in re.findall(r"[^,;\s]+", re.sub(r"\s*[-\N{EN DASH}]\s*", "-", indices)):
        match = _SPAN.fullmatch(part)
        span = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not span:
            raise CalispanError(
                f"'{part}' is not an index or a rising span. Write them like 3,17,40-45."
            )
        spans.append(span)
    return spans


def among(
    samples: NDArray[np.int64], indices: Indices, count: int, label: str
) -> NDArray[np.bool_]:
    """Which of `samples` are listed in `indices`, which must all be below `count`."""
    listed = np.zeros(count, bool)
    for span in parse_indices(indices):
        if span.start < 0 or span.stop > count:
            odd = span.start if span.start < 0 else span[-1]
            raise CalispanError(f"{label}: has no sample {odd}. Choose from 0 to {count - 1}.")
        listed[span.start : span.stop] = True
    return listed[samples]


def select(
    samples: Sequence[int], limit: int | None, exclude: Indices, count: int, label: str
) -> Sequence[int]:
    """The first `limit` samples, less the excluded ones."""
    at_least(1, limit=limit)
    samples = samples[:limit]
    if isinstance(exclude, str | tuple) and not exclude:
        return samples
    indices = np.asarray(samples, np.int64)
    kept = indices[~among(indices, exclude, count, label)]
    if not len(kept):
        raise CalispanError(f"{label}: every sample is excluded. Keep at least one.")
    return tuple(kept.tolist())
