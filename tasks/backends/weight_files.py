"""Weights that a model keeps in files beside it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from calispan.tasks.core.errors import CalispanError, file_errors


def weight_files(model: Path, names: Iterable[str]) -> tuple[Path, ...]:
    names = sorted(set(names))
    for name in names:
        outside = Path(name).is_absolute() or ".." in Path(name).parts
        if outside or not (model.parent / name).is_file():
            raise CalispanError(
                f"{model}: its weights file '{name}' is not beside it. Put it there."
            )
    return tuple(model.absolute().parent / name for name in names)


def digest_with(file_digest: str, files: tuple[Path, ...]) -> str:
    digest = hashlib.sha256(file_digest.encode())
    for path in files:
        with file_errors(path), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest() if files else file_digest
