"""Recognise Zarr stores, read and write their attributes, and explain why one could not be read."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path, PurePath
from typing import Any

from calispan.tasks.storage.durable import write_whole
from calispan.tasks.storage.paths import is_file, is_remote, make_folder
from calispan.tasks.support.errors import CalispanError, ResourceError, file_errors

SUFFIX = ".zarr"
_DAMAGE = (ValueError, LookupError, TypeError, RuntimeError, EOFError, BadGzipFile, zlib.error)


def is_store_name(path: str | Path) -> bool:
    return PurePath(str(path)).suffix.lower() == SUFFIX


def is_zarr(path: Path) -> bool:
    return any(is_file(path / marker) for marker in ("zarr.json", ".zgroup", ".zarray"))


@contextmanager
def zarr_errors(path: Path) -> Iterator[None]:
    with file_errors(path):
        if not is_remote(path):
            path.stat()
        try:
            yield
        except _DAMAGE as error:
            raise CalispanError(
                f"{path}: not a Zarr store of the kind expected, or a damaged one ({error}). "
                "Copy or create it again."
            ) from error


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Pass over a store that makes no sense, but not over storage that fails to answer."""
    try:
        yield
    except ResourceError:
        raise
    except CalispanError:
        pass


def attributes(path: Path) -> dict[str, Any]:
    """A group's, read without the cost of importing zarr. Empty if there is none."""
    with file_errors(path):
        try:
            content = (path / "zarr.json").read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return {}
    with zarr_errors(path):
        return dict(dict(json.loads(content)).get("attributes", {}))


def write_group(path: Path, found: dict[str, Any]) -> None:
    """Make a group, or replace its attributes, in one step."""
    make_folder(path)
    document = {"attributes": dict(sorted(found.items())), "zarr_format": 3, "node_type": "group"}
    write_whole(path / "zarr.json", json.dumps(document, indent=2).encode())
