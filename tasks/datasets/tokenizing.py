"""A Hugging Face tokenizer, with the settings that it and the files beside it store."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.frontends.hub import read_settings
from calispan.tasks.frontends.processors import TEXT, load_processor
from calispan.tasks.storage.paths import is_folder, read_small
from calispan.tasks.support.errors import CalispanError, file_errors, one_line, require

_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>")
# The model types whose positions start after the pad id.
_LIKE_ROBERTA = ("roberta", "camembert", "mpnet", "longformer", "data2vec", "luke", "ibert", "xmod")
_LONGEST = 10**6  # Configurations give a far larger number for no limit.


@dataclass(frozen=True)
class Tokenizing:
    """Its repr is part of the data's fingerprint."""

    definition: str = field(repr=False)
    digest: str
    stored_length: int | None
    cut_side: str
    pad_id: int | None
    pad_type_id: int
    pad_side: str
    first_position: int
    max_length: int | None = None
    pads: bool = False

    @property
    def length(self) -> int | None:
        return self.max_length or self.stored_length

    def __call__(self, *texts: str) -> dict[str, NDArray[Any]]:
        """Everything that a model may take for one sentence, or for a pair."""
        tokenizer, special = compiled(self.definition, self.length, self.cut_side)
        found = tokenizer.encode(*texts)
        room = (self.length or 0) - len(found.ids) if self.pads else 0
        sides = (room, 0) if self.pad_side == "left" else (0, room)

        def padded(values: Any, fill: int | None) -> NDArray[Any]:
            return np.pad(np.array(values, np.int64), sides, constant_values=fill or 0)

        positions = self.first_position + np.arange(len(found.ids) + sides[1])
        if self.first_position:
            positions = padded(positions[: len(found.ids)], self.pad_id)
        return {
            "ids": padded(found.ids, self.pad_id),
            "mask": padded([1] * len(found.ids), 0),
            "types": padded(found.type_ids, self.pad_type_id),
            "special": padded(np.isin(found.ids, special), 1),
            "positions": np.pad(positions, (len(found.ids) + room - len(positions), 0)),
        }


def own_tokenizer(folder: Path, max_length: int | None) -> Tokenizing:
    """As transformers builds it, which also takes older files and the configuration's word."""
    tokenizer, model = (
        load_processor(folder, TEXT, "the tokenizer"),
        read_settings(folder / "config.json"),
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CalispanError(
            f"{type(tokenizer).__name__} has no tokenizer.json form. Give its arrays instead."
        )
    settings = {x: getattr(tokenizer, x) for x in ("pad_token", "padding_side", "truncation_side")}
    positions = model.get("max_position_embeddings") or model.get("n_positions") or _LONGEST
    is_roberta = any(word in model.get("model_type", "") for word in _LIKE_ROBERTA)
    settings["model_max_length"] = min(tokenizer.model_max_length, positions - 2 * is_roberta)
    document = {**json.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None}
    return _tokenizing(json.dumps(document), settings, model.get("model_type"), max_length)


def open_tokenizer(path: Path, max_length: int | None) -> Tokenizing:
    with file_errors(path):
        path = path / "tokenizer.json" if is_folder(path) else path
    definition = read_small(path, "a tokenizer").decode("utf-8-sig", "replace")
    require("tokenizers", "text")
    settings, model = (
        read_settings(path.with_name(name)) for name in ("tokenizer_config.json", "config.json")
    )
    try:
        return _tokenizing(definition, settings, model.get("model_type"), max_length)
    except Exception as error:  # The library's own errors have no class.
        raise CalispanError(
            f"{path}: not a tokenizer ({one_line(error)}). Give the model's tokenizer.json."
        ) from error


def _tokenizing(
    definition: str, settings: dict[str, Any], model_type: str | None, max_length: int | None
) -> Tokenizing:
    """As in transformers, tokenizer_config.json has the last word on sides and the pad token."""
    document, (tokenizer, special) = json.loads(definition), compiled(definition, None, "right")
    cutting, padding = (document.get(key) or {} for key in ("truncation", "padding"))
    named = settings.get("pad_token") or padding.get("pad_token")
    tokens = [named["content"] if isinstance(named, dict) else named] if named else _PAD_TOKENS
    known = (x for x in map(tokenizer.token_to_id, tokens) if x is not None)
    pad_id = next(known, padding.get("pad_id"))
    if model_type:
        like_roberta = any(word in model_type for word in _LIKE_ROBERTA)
    else:
        like_roberta = list(map(tokenizer.id_to_token, special)) == ["<s>", "</s>"] and pad_id == 1
    length = cutting.get("max_length") or settings.get("model_max_length") or _LONGEST
    return Tokenizing(
        definition,
        hashlib.sha256(definition.encode()).hexdigest(),
        int(length) if length < _LONGEST else None,
        (settings.get("truncation_side") or cutting.get("direction") or "right").lower(),
        pad_id,
        padding.get("pad_type_id", 0),
        (settings.get("padding_side") or padding.get("direction") or "right").lower(),
        (pad_id or 0) + 1 if like_roberta else 0,
        max_length,
    )


@lru_cache(3)
def compiled(definition: str, length: int | None, side: str) -> tuple[Any, list[int]]:
    """Also the ids that it adds to any text. Only JSON sets it up in every version alike."""
    cutting = {
        "direction": side.title(),
        "max_length": length,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    document = {**json.loads(definition), "padding": None, "truncation": length and cutting}
    tokenizer = require("tokenizers", "text").Tokenizer.from_str(json.dumps(document))
    if hasattr(tokenizer, "compile"):  # From version 1 on.
        tokenizer = tokenizer.compile()
    return tokenizer, list(tokenizer.encode("").ids)
