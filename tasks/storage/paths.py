"""Paths on a disk and in a bucket. A URL becomes a UPath, which has pathlib's methods."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast
from urllib.parse import unquote, urlsplit

from calispan.tasks.storage import bucket, disk
from calispan.tasks.support.errors import CalispanError, file_errors, refuse_secrets, require

Others = ParamSpec("Others")
Result = TypeVar("Result")
_URL = re.compile(r"[A-Za-z][\w+.-]+://")


def as_path(given: Any) -> Path:
    refuse_secrets(str(given))
    if not isinstance(given, str):
        return cast(Path, given) if is_remote(given) else Path(given)
    if not _URL.match(given):
        return Path(given)
    url = urlsplit(given)
    if url.scheme == "file":
        return Path(unquote(given[len("file://") :].removeprefix("localhost")))
    # Other jobs write there too, so no listing may be remembered.
    options: dict[str, Any] = {"use_listings_cache": False}
    if url.scheme in ("s3", "s3a"):
        require("s3fs", "s3")
        # Some servers send a whole object's checksum with a range of it, which then never matches.
        own = require("fsspec", "s3").config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"response_checksum_validation": "when_required", **own}
    try:
        path = require("upath", "s3").UPath(given.rstrip("/"), **options)
        path.fs  # noqa: B018
    except (ValueError, ImportError) as error:
        raise CalispanError(f"{given}: fsspec cannot open such a URL ({error}).") from error
    return cast(Path, path)


def is_path(value: object) -> bool:
    return isinstance(value, str | PathLike) or is_remote(value)


def is_remote(path: object) -> bool:
    return not isinstance(path, Path) and hasattr(path, "storage_options")


def _either(
    on_disk: Callable[Concatenate[Path, Others], Result],
    in_bucket: Callable[Concatenate[Path, Others], Result],
) -> Callable[Concatenate[Path, Others], Result]:
    def call(path: Path, /, *others: Others.args, **named: Others.kwargs) -> Result:
        return (in_bucket if is_remote(path) else on_disk)(path, *others, **named)

    return call


real = _either(lambda path: Path(os.path.realpath(path)), lambda path: path)
"""With symbolic links followed."""
open_binary = _either(lambda path: path.open("rb"), bucket.open_binary)
read_range = _either(disk.read_range, bucket.read_range)
"""In one request. It is shorter where the file ends first."""
put = _either(disk.put, bucket.put)
"""The file appears whole or not at all, even if several write it at once."""
flush = _either(disk.flush, lambda path: None)
"""Make sure that a file, or a folder's list of names, has reached the disk."""
stamp = _either(disk.stamp, bucket.stamp)
"""What changes whenever the file does, and not when it is renamed. Empty if there is none."""
files_under = _either(disk.files_under, lambda folder: iter(bucket.stamps_under(folder)))
"""Relative to it, in no order. A bucket has no folders, only names with slashes."""
names_in = _either(disk.names_in, bucket.names_in)
"""Those that start with a prefix. Empty if there is no such folder."""
is_file = _either(lambda path: path.is_file(), lambda path: bool(bucket.stamp(path)))
is_folder = _either(lambda path: path.is_dir(), bucket.is_folder)
exists = _either(lambda path: path.exists(), lambda path: is_file(path) or any(files_under(path)))
make_folder = _either(lambda path: path.mkdir(parents=True, exist_ok=True), lambda path: None)
delete_file = _either(lambda path: path.unlink(missing_ok=True), bucket.delete_file)
delete = _either(disk.delete, bucket.delete)
"""A file or a whole folder, if it is there."""
for_zarr = _either(lambda path: path, bucket.for_zarr)


def beside(path: Path, purpose: str) -> Path:
    """A hidden name next to it."""
    return path.with_name(f".{path.name}.{purpose}")


def read_small(path: Path, what: str, most: int = 2**28) -> bytes:
    """A file that is read whole. A far larger one, given by mistake, is refused unread."""
    with file_errors(path):
        if path.stat().st_size > most:
            raise CalispanError(f"{path}: has over {most // 2**20} MB, so it is not {what}.")
        return path.read_bytes()


def read_optional(path: Path) -> bytes | None:
    """A file that may lie beside another, or None."""
    with file_errors(path):
        try:
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            # To those who may not list a bucket, S3 gives this answer for any absent object.
            try:
                listed = names_in(path.parent, path.name)
            except PermissionError:
                listed = []
            if path.name in listed:
                raise
            return None


def copy_file(source: Path, target: Path) -> None:
    """An object appears whole or not at all."""
    copy = bucket.copy_file if is_remote(source) or is_remote(target) else shutil.copyfile
    copy(source, target)


def discard(path: Path) -> None:
    """Delete what is only in the way, where failing to is no reason to stop."""
    with suppress(Exception):
        delete(path)
