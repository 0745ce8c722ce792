"""Where exported models are kept."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from calispan.tasks.backends import read_model_file
from calispan.tasks.models.files import MOST_BYTES
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import discard, stamp
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import file_errors

Write = Callable[[Path], None]
"""Writes a model to that file. It raises if the model is not sound."""


def cached(label: str, name: str, sources: Iterable[Path], write: Write) -> Model:
    """The export of some files, which every later command finds again while they are unchanged."""
    with file_errors(label):
        marks = [(str(path), stamp(path)) for path in sources]
    key = hashlib.sha256(repr((marks, name, version("calispan"))).encode()).hexdigest()[:24]
    path = user_cache_path("calispan") / "exports" / key / name
    if not path.exists():
        with file_errors(path.parents[1], "write"):
            path.parents[1].mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=path.parents[1]))
            try:
                write(draft / name)
                with suppress(OSError):  # Another job was the first.
                    draft.rename(path.parent)
            finally:
                discard(draft)
    return replace(read_model_file(path), label=label)


def for_this_process(label: str, suffix: str, write: Write) -> Model:
    """The export of an object in memory. Results may read it again, so it stays until exit."""
    with file_errors(folder := _scratch().folder, "write"):
        draft = Path(tempfile.mkdtemp(dir=folder)) / f"model.{suffix}"
        try:
            write(draft)
            path = folder / read_model_file(draft).digest / draft.name
            with suppress(OSError):  # The same model is there already.
                draft.parent.rename(path.parent)
        finally:
            discard(draft.parent)
    return replace(read_model_file(path), label=label, origin="<MODEL>")


def proto_writer(proto: Any) -> Write:
    """Saving weights apart changes a proto, so that is done to a copy."""
    import onnx

    def write(path: Path) -> None:
        if sum(x.ByteSize() for x in proto.graph.initializer) < MOST_BYTES // 2:
            onnx.save(proto, path)
            return
        (copy := onnx.ModelProto()).CopyFrom(proto)
        onnx.save(copy, path, save_as_external_data=True, location=f"{path.name}.data")

    return write


@cache
def _scratch() -> Scratch:
    return Scratch()
