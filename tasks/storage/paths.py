"""A URL becomes a UPath, which has pathlib's methods. Here is what differs between the two."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import urlsplit

from calispan.tasks.core.errors import CalispanError, require

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
# The layout of an HDF5 file is scattered over it, so reading far ahead would fetch much in vain.
_BLOCK_BYTES, _BLOCKS_KEPT = 2**18, 64


def as_path(given: Any) -> Path:
    if not isinstance(given, str):
        return cast(Path, given) if is_remote(given) else Path(given)
    if not _URL.match(given):
        return Path(given)
    url = urlsplit(given)
    if url.password or url.query:
        raise CalispanError(
            f"A URL that starts with {url.scheme}:// has a password or a query in it, which would "
            "be printed and stored. Give credentials through the environment instead."
        )
    if url.scheme == "file":
        return Path(given.removeprefix("file://"))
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
    if not is_remote(path):
        return path.open("rb")
    options = {"cache_type": "blockcache", "cache_options": {"maxblocks": _BLOCKS_KEPT}}
    system, name = _in_bucket(path)
    return cast(IO[bytes], system.open(name, "rb", block_size=_BLOCK_BYTES, **options))


def read_range(path: Path, start: int, length: int | None) -> bytes:
    """In one request. It is shorter where the file ends first."""
    if is_remote(path):
        system, name = _in_bucket(path)
        end = None if length is None else start + length
        return b"" if length == 0 else bytes(system.cat_file(name, start=start, end=end))
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def files_under(folder: Path) -> Iterator[str]:
    """Relative to it, in no order. A bucket has no folders, only names with slashes."""
    return iter(stamps_under(folder) if is_remote(folder) else _walk(folder))


def stamps_under(folder: Path) -> dict[str, list[Any]]:
    """Every file's `stamp`. For a bucket, that takes one listing and not a request for each."""
    if not is_remote(folder):
        return {name: stamp(folder / name) for name in _walk(folder)}
    system, prefix = _in_bucket(folder)
    found = system.find(prefix, detail=True).items()
    inside = ((name, info) for name, info in found if name.startswith(f"{prefix}/"))
    return {x[len(prefix) + 1 :]: _stamp(info) for x, info in inside if not x.endswith("/")}


def names_in(folder: Path) -> list[str]:
    """Empty if there is no such folder."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return [path.name for path in folder.iterdir()]
    return []


def is_folder(path: Path) -> bool:
    """Some servers go on listing a prefix whose objects are all gone."""
    return any(files_under(path)) if is_remote(path) else path.is_dir()


def stamp(path: Path) -> list[Any]:
    """What changes whenever the file does, and not when it is renamed. Empty if there is none."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            system, name = _in_bucket(path)
            return _stamp(system.info(name))
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return []


def make_folder(path: Path) -> None:
    if not is_remote(path):
        path.mkdir(parents=True, exist_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """An object appears whole or not at all."""
    if is_remote(source) and is_remote(target):
        _in_bucket(source)[0].cp_file(_in_bucket(source)[1], _in_bucket(target)[1])
    elif is_remote(source):
        system, name = _in_bucket(source)
        system.get_file(name, str(target))
    elif is_remote(target):
        system, name = _in_bucket(target)
        system.put_file(str(source), name)
    else:
        shutil.copyfile(source, target)


def delete(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            system, name = _in_bucket(path)
            system.rm([name, *(f"{name}/{each}" for each in files_under(path))][::-1])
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
    for parent, _, names in os.walk(folder):
        prefix = parent[len(str(folder)) + 1 :].replace(os.sep, "/")
        yield from (f"{prefix}/{name}" if prefix else name for name in names)


def _in_bucket(path: Any) -> tuple[Any, str]:
    return path.fs, path.path.rstrip("/")


def _stamp(info: dict[str, Any]) -> list[Any]:
    marks = (info.get(key) for key in ("ETag", "etag", "LastModified", "mtime", "created"))
    return [str(next(filter(None, marks), "")).strip('"'), info.get("size")]
