"""Choose samples by index, and tensors by name, pattern or operator."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph.tensors import Tensor
from calispan.tasks.support.errors import CalispanError, at_least, listing

Indices = str | int | Iterable[int]
Names = str | Iterable[str] | None
_MAIN_GRAPH = "model_0/subg_0/"
_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def parse_indices(indices: Indices) -> list[range]:
    """Read "3,17,40-45". A span includes both of its ends."""
    if not isinstance(indices, str):
        listed = list(indices) if isinstance(indices, Iterable) else [indices]
        for index in listed:
            if isinstance(index, bool) or not isinstance(index, int | np.integer):
                raise CalispanError(
                    f"Samples are chosen by index, not by {type(index).__name__}. Give whole "
                    'numbers, text like "3,40-45" or, for a mask, runs.samples[mask].'
                )
        return [range(index, index + 1) for index in listed]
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


def index_spans(indices: Sequence[int] | NDArray[np.int64]) -> list[str]:
    """Such as ["3", "40-45"]."""
    ordered = np.unique(indices)
    pieces = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1) if len(ordered) else []
    return [f"{x[0]}-{x[-1]}" if len(x) > 1 else str(x[0]) for x in pieces]


def among(
    samples: NDArray[np.int64], indices: Indices, count: int, label: str, noun: str = "sample"
) -> NDArray[np.bool_]:
    """Which of `samples` are listed in `indices`, which must all be below `count`."""
    listed = np.zeros(count, bool)
    for span in parse_indices(indices):
        if span.start < 0 or span.stop > count:
            odd = span.start if span.start < 0 else span[-1]
            raise CalispanError(f"{label}: has no {noun} {odd}. Choose from 0 to {count - 1}.")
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


def find_tensor(tensors: tuple[Tensor, ...], name: str, strictly: bool = False) -> int:
    """A name goes before a key. With `strictly`, one that is another tensor's key is refused."""
    found = [i for i, tensor in enumerate(tensors) if tensor.name == name]
    key = str(name).removeprefix(_MAIN_GRAPH)
    keyed = [i for i, tensor in enumerate(tensors) if str(tensor.key) == key]
    if strictly and found and keyed and found != keyed:
        raise CalispanError(
            f"'{name}' is the name of {tensors[found[0]].key}, and also the key of "
            f"{tensors[keyed[0]].label}. Write a key in full, as in {_MAIN_GRAPH}{key}."
        )
    found = found or keyed
    if len(found) > 1:
        keys = listing(tensors[i].key for i in found)
        raise CalispanError(f"Several tensors are named '{name}'. Use a key: {keys}.")
    if not found:
        close = get_close_matches(str(name), [tensor.label for tensor in tensors])
        hint = f"Did you mean {listing(close)}?" if close else "Use a key, such as op_3."
        nameless = "" if any(t.name for t in tensors) else " These runs need --model to have names."
        raise CalispanError(f"No float tensor is named '{name}'. {hint}{nameless}")
    return found[0]


def choose_tensors(
    tensors: tuple[Tensor, ...], name: Names, pattern: Names, op_type: Names
) -> list[int]:
    """The columns that meet every condition given, in the model's order."""
    columns = list(range(len(tensors)))
    if name is not None:
        columns = sorted({find_tensor(tensors, each) for each in _names(name)})
    if pattern is not None:
        patterns = _names(pattern)
        columns = [c for c in columns if any(fnmatchcase(tensors[c].label, p) for p in patterns)]
    if op_type is not None:
        kinds = {each.casefold() for each in _names(op_type)}
        columns = [c for c in columns if tensors[c].op_type.casefold() in kinds]
    if tensors and not columns:
        known = sorted({tensor.op_type for tensor in tensors} - {""})
        hint = f"The operators are {listing(known, 30)}." if known else "Names need the model."
        raise CalispanError(f"No tensor meets these conditions. A pattern is like *conv*. {hint}")
    return columns


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
