"""A text file with one sentence on each line, which a tokenizer turns into a model's inputs."""

import csv
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.datasets.listings import read_lines
from calispan.tasks.datasets.source import BY_CONTENT, Sample, Source
from calispan.tasks.datasets.tokenizing import Tokenizing
from calispan.tasks.graph.tensors import InputSpec
from calispan.tasks.models.model import Model
from calispan.tasks.models.roles import BRANCH, CACHE, IDS, empty_cache_shape, role_of, roles_of
from calispan.tasks.support.errors import BadSampleError, CalispanError, listing, one_line

_USUAL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_LINES_TO_SEE, _NEARLY_ALL = 200, 0.9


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
        own, words = self.decoder, "not cut"
        if own.length:
            padded = f"padded{' on the left' * (own.pad_side == 'left')} or " * own.pads
            words = f"{padded}cut{' on the left' * (own.cut_side == 'left')} to {own.length} tokens"
        if "positions" in roles_of(self.inputs):
            words += f", positions from {own.first_position}"
        return f"tokenizer {own.digest[:12]}, {words}"

    def read(self, samples: Sequence[int]) -> Iterator[Sample]:
        roles = roles_of(self.inputs)
        for place, texts in self.texts(samples):
            try:
                values = self.decoder(*texts)
            except Exception as error:  # It has no class of its own.
                raise BadSampleError(f"{self.label}: {place}: {one_line(error)}.") from error
            tensors = [_tensor(values, *each) for each in zip(roles, self.inputs, strict=True)]
            yield Sample(tensors, place)

    def texts(self, samples: Sequence[int]) -> Iterator[tuple[str, Sequence[str]]]:
        """Each sample's place in words, and its text."""
        return ((f"line {line}", [text]) for line, text in (self.sentences[x] for x in samples))

    def fed(self, model: Model) -> Collection[str]:
        return [spec.name for spec in model.optional_inputs if role_of(spec.name)]

    def for_model(self, model: Model | None, first: int = 0) -> Self:
        length = self.decoder.max_length
        if not model:
            usual = (InputSpec(name, np.dtype(np.int64), (1, length)) for name in _USUAL_INPUTS)
            return self if self.inputs else replace(self, inputs=tuple(usual))
        pairs = list(zip(roles_of(model.inputs), model.inputs, strict=True))
        caches = [spec for role, spec in pairs if role == CACHE]
        roles = [role for role, _ in pairs if role not in (CACHE, BRANCH)]
        texts = [spec for role, spec in pairs if role in roles]
        shapes = {spec.shape[-1:] for spec in texts if len(spec.shape) in (1, 2)}
        fits = all(len(spec.shape) in (1, 2) for spec in texts) and len(shapes) == 1
        if caches and ((1,) in shapes or not all(map(empty_cache_shape, caches))):
            raise CalispanError(
                f"{model.label}: takes one token at a time, or a cache of a fixed length, so text "
                "cannot start it. Give the export that also reads the prompt, such as model.onnx "
                "or decoder_model_merged.onnx, or give arrays."
            )
        if not fits or "" in roles or IDS not in roles or len(set(roles)) < len(roles):
            unclear = [spec.name for role, spec in pairs if not role]
            doubt = f" '{unclear[0]}' could be token ids or other values." if unclear else ""
            raise CalispanError(
                f"{model.label}: takes {listing(f'{x.name} ({x})' for x in texts)}, but "
                f"sentences give only {listing((*_USUAL_INPUTS, 'position_ids'))}.{doubt} "
                "Give arrays."
            )
        ((fixed,),) = shapes
        if fixed and length not in (None, fixed):
            raise CalispanError(
                f"{model.label}: takes {fixed} tokens, not {length}. Leave --max-length out."
            )
        if fixed and self.decoder.pad_id is None:
            raise CalispanError(
                f"{model.label}: takes {fixed} tokens, but the tokenizer has no pad token. "
                "Programs then pad with id 0, or with the token that ends a text. Name yours in "
                'a tokenizer_config.json beside it, as {"pad_token": "..."}.'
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
        return BY_CONTENT + hashlib.sha256(repr(self.sentences).encode()).hexdigest()

    def stamp(self) -> str:
        return ""  # The file was read once.


def _tensor(values: Mapping[str, NDArray[Any]], role: str, spec: InputSpec) -> NDArray[Any]:
    """A decoder reads each text as a prompt, with nothing in its cache."""
    if role in (CACHE, BRANCH):
        return np.zeros(empty_cache_shape(spec) or spec.unit_shape, spec.dtype)
    return np.array(values[role], spec.dtype, ndmin=len(spec.shape))


def open_sentences(path: Path, decoder: Tokenizing) -> SentenceSource:
    try:
        lines = read_lines(path)
    except UnicodeError:
        raise CalispanError(
            f"{path}: not UTF-8 text. Save it so, with one sentence a line."
        ) from None
    if _is_table([text for _, text in lines[:_LINES_TO_SEE]]):
        raise CalispanError(
            f"{path}: is a table, whose keys and separators would be tokenized as if they were "
            "text. Give --column NAME, and name a file of JSON records .jsonl."
        )
    if not lines:
        raise CalispanError(f"{path}: holds no sentences. Put one on each line.")
    return SentenceSource(str(path), path.absolute(), lines, len(lines), decoder)


def _is_table(lines: Sequence[str]) -> bool:
    """JSON records, columns between tabs, or other columns under a header."""
    least = max(1, _NEARLY_ALL * len(lines))
    if sum(map(_is_record, lines)) >= least or sum("\t" in x.strip() for x in lines) >= least:
        return True
    for separator in ",;|":
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=separator))
            for place, header in enumerate(rows[:3]):  # A title may stand above it.
                named = header[1:] and all(re.fullmatch(r"[A-Za-z_][\w.-]*|", x) for x in header)
                below = [len(row) == len(header) for row in rows[place + 1 :]]
                if named and below[1:] and np.mean(below) >= _NEARLY_ALL:
                    return True
    return False


def _is_record(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line.strip().removesuffix(",")), dict | list)
    return False
