"""Weights that a model keeps in files beside it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from calispan.tasks.storage.paths import is_file, is_remote, real
from calispan.tasks.support.errors import CalispanError, file_errors


def weight_files(model: Path, names: Iterable[str]) -> tuple[Path, ...]:
    """A model from a stranger must not be able to name a private file, and get its bytes."""
    names = sorted(set(names))
    for name in names:
        outside = Path(name).is_absolute() or ".." in Path(name).parts or "://" in name
        with file_errors(model):
            if outside or not is_file(model.parent / name):
                raise CalispanError(
                    f"{model}: its weights file '{name}' is not beside it. Put it there."
                )
        if not is_remote(model) and not _is_at_home(real(model.parent / name), model):
            raise CalispanError(
                f"{model}: its weights file '{name}' is a link that leads out of the model's "
                "folder. If that file really holds the weights, copy it in place of the link."
            )
    return tuple(model.absolute().parent / name for name in names)


def _is_at_home(file: Path, model: Path) -> bool:
    """In a Hugging Face cache, every file of a snapshot is a link into the entry's `blobs`."""
    folder = real(model.parent)
    entries = (x.parent for x in folder.parents if x.name == "snapshots")
    blobs = (entry / "blobs" for entry in entries if entry.name.startswith("models--"))
    return folder in file.parents or file.parent in (real(model).parent, *blobs)


def digest_with(file_digest: str, files: tuple[Path, ...]) -> str:
    digest = hashlib.sha256(file_digest.encode())
    for path in files:
        with file_errors(path), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest() if files else file_digest
