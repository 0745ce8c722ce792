"""A text file with one sentence on each line, which a tokenizer turns into a model's inputs."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from calispan.tasks.core.errors import (
    BadSampleError,
    CalispanError,
    at_least,
    file_errors,
    listing,
    one_line,
    require,
)
from calispan.tasks.core.model import Model
from calispan.tasks.core.tensors import InputSpec
from calispan.tasks.datasets.listings import read_lines
from calispan.tasks.datasets.source import Sample, Source
from calispan.tasks.storage.paths import is_folder

# What an input holds, by its name. The first that fits counts.
_ROLES = {"mask": "mask", "types": "type|segment", "positions": "pos", "ids": "id|token|word"}
_USUAL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Tokenizing:
    """Its repr is part of the data's fingerprint."""

    definition: str = field(repr=False)
    digest: str
    max_length: int | None
    pads: bool = False


@dataclass(frozen=True, eq=False)
class SentenceSource(Source):
    label: str
    path: Path
    sentences: Sequence[tuple[int, str]] | Mapping[int, tuple[int, str]]
    """With their line numbers. A task's copy holds only its own."""
    count: int
    decoder: Tokenizing
    inputs: tuple[InputSpec, ...] = ()

    @property
    def preprocessing(self) -> str:
        length, pads = self.decoder.max_length, self.decoder.pads
        cut = f"{'padded or cut' if pads else 'cut'} to {length} tokens" if length else "not cut"
        return f"tokenizer {self.decoder.digest[:12]}, {cut}"

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        tokenizer = _compiled(self.decoder)
        roles = [_role(spec.name) if self.inputs[1:] else "ids" for spec in self.inputs]
        for sample in samples:
            line, text = self.sentences[sample]
            try:
                found = tokenizer.encode(text)
            except Exception as error:  # It has no class of its own.
                raise BadSampleError(f"{self.label}: line {line}: {one_line(error)}.") from error
            values = {"ids": found.ids, "mask": found.attention_mask, "types": found.type_ids}
            values["positions"] = range(len(found.ids))
            tensors = [
                np.array(values[role], spec.dtype, ndmin=len(spec.shape))
                for role, spec in zip(roles, self.inputs, strict=True)
            ]
            yield Sample(tensors, f"line {line}")

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        length = self.decoder.max_length
        if not model:
            usual = (InputSpec(name, np.dtype(np.int64), (1, length)) for name in _USUAL_INPUTS)
            return self if self.inputs else replace(self, inputs=tuple(usual))
        roles = [_role(spec.name) if model.inputs[1:] else "ids" for spec in model.inputs]
        shapes = {spec.shape[-1:] for spec in model.inputs if len(spec.shape) in (1, 2)}
        fits = all(len(spec.shape) in (1, 2) for spec in model.inputs) and len(shapes) == 1
        if not fits or "" in roles or "ids" not in roles or len(set(roles)) < len(roles):
            raise CalispanError(
                f"{model.label}: takes {listing(f'{x.name} ({x})' for x in model.inputs)}, but "
                f"sentences give only {listing((*_USUAL_INPUTS, 'position_ids'))}. Give arrays."
            )
        ((fixed,),) = shapes
        if fixed and length not in (None, fixed):
            raise CalispanError(
                f"{model.label}: takes {fixed} tokens, not {length}. Leave --max-length out."
            )
        decoder = replace(self.decoder, max_length=fixed or length, pads=bool(fixed))
        return replace(self, decoder=decoder, inputs=model.inputs)

    def narrow(self, samples: Sequence[int]) -> Self:
        return replace(self, sentences={sample: self.sentences[sample] for sample in samples})

    def paths(self) -> Iterator[Path]:
        yield self.path

    def shared_paths(self) -> Iterator[Path]:
        return iter(())

    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.sentences).encode()).hexdigest()

    def stamp(self) -> str:
        return ""  # The file was read once.


def open_sentences(path: Path, tokenizer: Path, max_length: int | None) -> SentenceSource:
    at_least(1, max_length=max_length)
    with file_errors(tokenizer):
        tokenizer = tokenizer / "tokenizer.json" if is_folder(tokenizer) else tokenizer
        definition = tokenizer.read_bytes().decode("utf-8-sig", "replace")
    decoder = Tokenizing(definition, hashlib.sha256(definition.encode()).hexdigest(), max_length)
    try:
        _compiled(decoder)
    except CalispanError:
        raise
    except Exception as error:
        raise CalispanError(
            f"{tokenizer}: not a tokenizer ({one_line(error)}). Give the model's tokenizer.json."
        ) from error
    try:
        lines = read_lines(path)
    except UnicodeError:
        raise CalispanError(
            f"{path}: not UTF-8 text. Save it so, with one sentence a line."
        ) from None
    if not lines:
        raise CalispanError(f"{path}: holds no sentences. Put one on each line.")
    return SentenceSource(str(path), path.absolute(), lines, len(lines), decoder)


def _role(name: str) -> str:
    return next((role for role, words in _ROLES.items() if re.search(words, name.lower())), "")


@lru_cache(2)
def _compiled(settings: Tokenizing) -> Any:
    tokenizers, length = require("tokenizers", "text"), settings.max_length
    tokenizer = tokenizers.Tokenizer.from_str(settings.definition)
    if length:
        tokenizer.truncation = tokenizers.Truncation(length)
    own, tokenizer.padding = tokenizer.padding, None
    if settings.pads:
        names = ("direction", "pad_id", "pad_type_id", "pad_token")
        options = {name: getattr(own, name) for name in names} if own else _pad_token(settings)
        tokenizer.padding = tokenizers.Padding(**options, length=length)
    return tokenizer.compile()


def _pad_token(settings: Tokenizing) -> dict[str, Any]:
    """Many files have such a token, but no padding set. RoBERTa's is not number 0."""
    added = json.loads(settings.definition).get("added_tokens") or ()
    found = (x for x in added if x["content"].lower() in ("[pad]", "<pad>"))
    return next(({"pad_id": x["id"], "pad_token": x["content"]} for x in found), {})
