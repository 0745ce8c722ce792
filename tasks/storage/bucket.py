"""Requests to object storage, through fsspec.

Its `exists` and `isfile` take any error for absence, and its `rm` expands wildcards and overlooks a
refusal. So only `info`, `find` and `rm_file` are used, and only FileNotFoundError means absent.
"""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from calispan.tasks.support.threads import in_threads

# The layout of an HDF5 file is scattered over it, so reading far ahead would fetch much in vain.
_BLOCK_BYTES, _BLOCKS_KEPT = 2**18, 64
MOST_LOOKED_UP = 64  # For more objects, a listing is quicker.


def open_binary(path: Path) -> IO[bytes]:
    options = {"cache_type": "blockcache", "cache_options": {"maxblocks": _BLOCKS_KEPT}}
    system, key = _parts(path)
    return cast(IO[bytes], system.open(key, "rb", block_size=_BLOCK_BYTES, **options))


def read_range(path: Path, start: int, length: int | None) -> bytes:
    system, key = _parts(path)
    try:
        end = None if length is None else start + length
        return b"" if length == 0 else bytes(system.cat_file(key, start=start, end=end))
    except OSError:
        if start >= system.info(key)["size"]:  # S3 answers that with an error.
            return b""
        raise


def put(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    write(content := io.BytesIO())
    path.write_bytes(content.getvalue())


def is_folder(path: Path) -> bool:
    """Some servers go on listing a prefix whose objects are all gone."""
    return not stamp(path) and bool(stamps_under(path))


def for_zarr(path: Any) -> Any:
    from zarr.storage import FsspecStore

    return FsspecStore.from_url(str(path), dict(path.storage_options))


def stamp(path: Path) -> list[Any]:
    system, key = _parts(path)
    with suppress(FileNotFoundError):
        if (info := system.info(key))["type"] != "directory":
            return _stamp(info)
    return []


def stamps_under(folder: Path) -> dict[str, list[Any]]:
    system, prefix = _parts(folder)
    found = _found(system, prefix, detail=True).items()
    inside = ((key, info) for key, info in found if key.startswith(f"{prefix}/"))
    return {x[len(prefix) + 1 :]: _stamp(info) for x, info in inside if not x.endswith("/")}


def stamps_of(folder: Path, names: Sequence[str]) -> list[list[Any]]:
    """Listing is a permission of its own, so this also works without it."""
    listed = {}
    if len(names) > MOST_LOOKED_UP:
        with suppress(PermissionError):
            listed = stamps_under(folder)
    others = [name for name in names if name not in listed]
    listed |= zip(others, in_threads(stamp, [folder / name for name in others]), strict=True)
    return [listed[name] for name in names]


def names_in(folder: Path, prefix: str = "") -> list[str]:
    system, key = _parts(folder)
    if prefix and "s3" in system.protocol:  # The server then leaves all other objects out.
        keys = _found(system, key, maxdepth=1, withdirs=True, prefix=prefix)
    else:
        keys = [f"{key}/{name}" for name in stamps_under(folder)]
    names = {each[len(key) + 1 :].partition("/")[0] for each in keys}
    return sorted(name for name in names if name and name.startswith(prefix))


def copy_file(source: Path, target: Path) -> None:
    if isinstance(source, Path):
        system, key = _parts(target)
        system.put_file(str(source), key)
    elif isinstance(target, Path):
        system, key = _parts(source)
        system.get_file(key, str(target))
    else:
        system, key = _parts(source)
        system.cp_file(key, _parts(target)[1])


def delete_file(path: Path) -> None:
    system, key = _parts(path)
    with suppress(FileNotFoundError):
        system.rm_file(key)


def delete(path: Path) -> None:
    inside = [path / name for name in stamps_under(path)]
    in_threads(delete_file, inside or [path] * bool(stamp(path)))


def _found(system: Any, key: str, **options: Any) -> Any:
    with suppress(FileNotFoundError):
        return system.find(key, **options)
    return {}


def _parts(path: Any) -> tuple[Any, str]:
    return path.fs, path.path.rstrip("/")


def _stamp(info: dict[str, Any]) -> list[Any]:
    marks = (info.get(key) for key in ("ETag", "etag", "LastModified", "mtime", "created"))
    return [str(next(filter(None, marks), "")).strip('"'), info.get("size")]
