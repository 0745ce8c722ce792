"""The small file beside an OMMD file, with what ONE's layout has no room for."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from calispan.tasks.storage.paths import read_optional, read_range, real
from calispan.tasks.support.errors import CalispanError, file_errors

# From after the count of runs, so that the note still fits once onert has appended to the file.
_START, _MOST_BYTES = 12, 2**16


class Note(msgspec.Struct, frozen=True):
    format: Literal["calispan-ommd-note"]
    version: Literal[1]
    model_digest: str
    recordings: list[dict[str, str]]
    length: int
    sha256: str
    """Of that many bytes of the runs. If they differ, another program has replaced the file."""


def note_path(path: Path) -> Path:
    return real(path).with_name(f"{real(path).name}.calispan.json")


def encode_note(path: Path, model_digest: str, recordings: Sequence[Mapping[str, Any]]) -> bytes:
    runs = read_range(path, _START, _MOST_BYTES)
    known = model_digest, list(map(dict, recordings)), len(runs), hashlib.sha256(runs).hexdigest()
    return json.dumps(msgspec.to_builtins(Note("calispan-ommd-note", 1, *known)), indent=1).encode()


def read_note(path: Path) -> Note | None:
    if (content := read_optional(note_path(path))) is None:
        return None
    try:
        note = msgspec.json.decode(content, type=Note)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CalispanError(
            f"{note_path(path)}: is damaged, or from a later calispan ({error}). Without that "
            "file, the runs can be read, but nothing says which model they are of."
        ) from error
    with file_errors(path):
        runs = read_range(path, _START, min(abs(note.length), _MOST_BYTES))
    return note if hashlib.sha256(runs).hexdigest() == note.sha256 else None
