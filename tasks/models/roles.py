"""What each input of a text model holds, and which of its outputs are a key-value cache."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from calispan.tasks.graph.tensors import InputSpec, Tensor

IDS, MASK, CACHE, BRANCH = "ids", "mask", "cache", "branch"
# By an input's whole name. A mere part of a name says nothing: "hidden" has "id".
_ROLES = {
    IDS: r"(input_?|token_?|text_?|src_?)*((word|token)_?)?(ids?|tokens)",
    MASK: r"(input_?)?(attention|attn)?_?masks?",
    "types": r"(input_?)?(token_?types?|types?|segments?)(_?ids?)?",
    "positions": r"(input_?)?(positions?|pos)(_?ids?)?",
    "special": r"special_tokens?_mask",
    CACHE: r"past([._](\d+|keys?|values?|self|decoder))*",
    BRANCH: r"use_cache_branch",
}
_DECORATION = re.compile(r"^serving_default_|([:._]\d+)+$")
_PRESENT = re.compile(r"presents?([._].*)?")


class Language(NamedTuple):
    """The places of a language model's inputs and outputs."""

    logits: int
    ids: int
    mask: int | None
    presents: tuple[int, ...]
    """The outputs that are the next step's cache."""


def roles_of(inputs: Sequence[InputSpec]) -> list[str]:
    """A model's only input holds token ids if it is an integer one, whatever it is called."""
    roles = [role_of(spec.name) for spec in inputs]
    return [IDS] if roles == [""] and inputs[0].dtype.kind in "iu" else roles


def role_of(name: str) -> str:
    plain = _DECORATION.sub("", name.lower())
    return next((role for role, words in _ROLES.items() if re.fullmatch(words, plain)), "")


def has_cache(tensors: Sequence[Tensor]) -> bool:
    """A decoder's is empty on purpose, and so is whatever is cut from it."""
    return any(role_of(x.name) == CACHE for x in tensors if x.key.kind == "input")


def presents_among(outputs: Sequence[str]) -> tuple[int, ...]:
    return tuple(place for place, name in enumerate(outputs) if _PRESENT.fullmatch(name.lower()))


def empty_cache_shape(spec: InputSpec) -> tuple[int, ...] | None:
    """For one text, and no earlier token. None if the cache cannot have that length."""
    free = [axis for axis, length in enumerate(spec.shape) if length is None]
    if free in ([], [0]) or len(free) > 2:
        return None
    return tuple(0 if axis == free[-1] else x for axis, x in enumerate(spec.unit_shape))
