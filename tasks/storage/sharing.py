"""Paths as a file that is passed on may hold them: from its own folder, and never from the root."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.storage.paths import is_remote, real

_FOLDERS = re.compile(r"(?<![^\s(,'\"])/(?:[^/\s]+/)+")


def relative(text: str, home: Path, placeholder: str = "") -> str:
    """Any other text stays as it is. A path that shares no folder with `home` loses its own."""
    if not text.startswith("/"):
        return text
    path = real(Path(text).parent) / Path(text).name
    if is_remote(home) or path.parts[:2] != real(home).parts[:2]:
        return placeholder or path.name
    found = os.path.relpath(path, real(home))
    return f"./{found}" if found.startswith("-") else found


def relative_names(names: str, home: Path) -> str:
    """A sample's files, with commas between them."""
    return ",".join(relative(x, home) for x in names.split(",")) if "/" in names else names


def relative_column(paths: NDArray[Any], home: Path) -> NDArray[Any]:
    changed = {x: relative_names(x, home) for x in set(paths.tolist()) if "/" in x}
    return np.array([changed.get(x, x) for x in paths], object) if changed else paths


def shareable(recording: Mapping[str, Any], home: Path) -> dict[str, Any]:
    found = dict(recording)
    if "dataset" in found:
        label = found["dataset"]
        found |= {key: relative(found[key], home) for key in ("dataset", "model")}
        found["skipped"] = [
            {**x, "reason": _FOLDERS.sub("", x["reason"].replace(label, found["dataset"]))}
            for x in found["skipped"]
        ]
    if "arguments" in found:
        words = found["arguments"]
        found["arguments"] = [
            relative(word, home, "<TOKENIZER>" if place else "<DATA>")
            if _is_path(words, place)
            else word
            for place, word in enumerate(words)
        ]
        found["model_path"] = relative(found["model_path"], home, "<MODEL>")
    return found


def located(recording: Mapping[str, Any], home: Path) -> dict[str, Any]:
    """With the paths that read its data again made absolute, so that they hold anywhere."""

    def absolute(text: str) -> str:
        whole = not text or text.startswith(("<", "hf:")) or "://" in text or is_remote(home)
        return text if whole else os.path.normpath(real(home) / text)

    if "arguments" not in recording:
        return dict(recording)
    words = recording["arguments"]
    words = [absolute(word) if _is_path(words, i) else word for i, word in enumerate(words)]
    return {**recording, "arguments": words, "model_path": absolute(recording["model_path"])}


def _is_path(arguments: list[str], place: int) -> bool:
    return not place or arguments[place - 1] in ("--tokenizer", "--processor")
