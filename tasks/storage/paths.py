"""A URL becomes a UPath, which has pathlib's methods. Here is what differs between the two."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import unquote, urlsplit

from calispan.tasks.storage import bucket
from calispan.tasks.support.errors import CalispanError, file_errors, refuse_secrets, require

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


def real(path: Path) -> Path:
    """With symbolic links followed."""
    return path if is_remote(path) else Path(os.path.realpath(path))


def open_binary(path: Path) -> IO[bytes]:
    """For reading. Only the ranges that are read are fetched."""
    return bucket.open_binary(path) if is_remote(path) else path.open("rb")


def read_range(path: Path, start: int, length: int | None) -> bytes:
    """In one request. It is shorter where the file ends first."""
    if is_remote(path):
        return bucket.read_range(path, start, length)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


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


def files_under(folder: Path) -> Iterator[str]:
    """Relative to it, in no order. A bucket has no folders, only names with slashes."""
    return iter(bucket.stamps_under(folder) if is_remote(folder) else _walk(folder))


def names_in(folder: Path, prefix: str = "") -> list[str]:
    """Those that start with `prefix`. Empty if there is no such folder."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(folder):
            return bucket.names_in(folder, prefix)
        return [path.name for path in folder.iterdir() if path.name.startswith(prefix)]
    return []


def is_file(path: Path) -> bool:
    return bool(bucket.stamp(path)) if is_remote(path) else path.is_file()


def is_folder(path: Path) -> bool:
    """Some servers go on listing a prefix whose objects are all gone."""
    return not is_file(path) and any(files_under(path)) if is_remote(path) else path.is_dir()


def exists(path: Path) -> bool:
    return is_file(path) or any(files_under(path)) if is_remote(path) else path.exists()


def stamp(path: Path) -> list[Any]:
    """What changes whenever the file does, and not when it is renamed. Empty if there is none."""
    if is_remote(path):
        return bucket.stamp(path)
    with suppress(FileNotFoundError):
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return []


def make_folder(path: Path) -> None:
    if not is_remote(path):
        path.mkdir(parents=True, exist_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """An object appears whole or not at all."""
    (bucket.copy_file if is_remote(source) or is_remote(target) else shutil.copyfile)(
        source, target
    )


def delete_file(path: Path) -> None:
    """If it is there."""
    if is_remote(path):
        bucket.delete_file(path)
    else:
        path.unlink(missing_ok=True)


def delete(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            bucket.delete(path)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def discard(path: Path) -> None:
    """Delete what is only in the way, where failing to is no reason to stop."""
    with suppress(Exception):
        delete(path)


def for_zarr(path: Path) -> Any:
    if not is_remote(path):
        return path
    from zarr.storage import FsspecStore

    return FsspecStore.from_url(str(path), dict(cast(Any, path).storage_options))


def _walk(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        prefix = parent[len(str(folder)) + 1 :].replace(os.sep, "/")
        yield from (f"{prefix}/{name}" if prefix else name for name in names)
