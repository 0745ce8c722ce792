"""Which files are samples: those under a folder, or those in one of ONE's list files."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from natsort import natsorted, ns

from calispan.tasks.datasets.files import Record
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.storage import bucket
from calispan.tasks.storage.paths import files_under, is_file, is_remote, open_binary
from calispan.tasks.support.errors import CalispanError, file_errors, plural, without_secrets

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_LIST_ENTRY = re.compile(r'"([^"]+)"|(\S+)')
_LONGEST_LINE = 2**24

Lines = Sequence[tuple[int, str]]


def list_folder(folder: Path) -> list[str]:
    """The files under a folder, in natural order, without the hidden ones that systems add."""
    with file_errors(folder):
        if is_remote(folder):
            paths = (name.split("/") for name in files_under(folder))
            found = [
                "/".join(x) for x in paths if all(map(_is_entered, x[:-1])) and _is_visible(x[-1])
            ]
        else:
            found = list(_walk(folder, "", ()))
    return natsorted(sorted(found), alg=ns.IGNORECASE)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def _is_entered(name: str) -> bool:
    return _is_visible(name) and not is_store_name(name)


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Links to folders are followed."""
    if (here := folder.resolve()) in above:
        raise CalispanError(
            f"{folder}: is a link to a folder that holds it, so it has no end. Remove it."
        )
    with os.scandir(folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan]
    for name, is_folder in entries:
        if is_folder and _is_entered(name):
            yield from _walk(folder / name, f"{prefix}{name}/", (*above, here))
        elif not is_folder and _is_visible(name):
            yield prefix + name


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers. Raises UnicodeError if it is not UTF-8 text."""
    lines = []
    with file_errors(path), io.TextIOWrapper(open_binary(path), "utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if "\0" in line or len(line) == _LONGEST_LINE:
                raise UnicodeError
            if line.strip():
                lines.append((number, line.rstrip()))
    return lines


def read_list(path: Path) -> tuple[Path, list[Record]]:
    """The folder that a list's paths start from, and each line's paths."""
    try:
        lines = [(number, line.strip()) for number, line in read_lines(path)]
    except UnicodeError:
        raise CalispanError(
            f"{path}: not a dataset. Give an .h5, .npy, .npz or .zarr file, a folder, or a list "
            "of files saved as UTF-8 text."
        ) from None
    if not lines:
        raise CalispanError(f"{path}: lists no files. Put each sample's files on one line.")
    # ONE resolves paths from the working directory; people also write them from the list's own.
    homes = [path.parent] if is_remote(path) else [Path.cwd(), path.absolute().parent]
    readings, failures = {}, []
    for home in dict.fromkeys(homes):
        records: list[Record] = []
        try:
            records.extend(_records(path, lines, _existence_test(home, lines)))
            readings[home] = records
        except _NoSuchFileError as error:
            failures.append((len(records), error))
    if not readings:
        raise CalispanError(str(max(failures, key=lambda failure: failure[0])[1]))
    (folder, records), *others = readings.items()
    for other, _ in others:
        for name in (name for record in records for name in record):
            if not (other / name).is_file() or not (folder / name).samefile(other / name):
                raise CalispanError(
                    f"{path}: '{name}' is both in the working directory and beside the list, and "
                    "either could be meant. Write absolute paths, or run this in the list's folder."
                )
    return folder, records


class _NoSuchFileError(Exception):
    """The list's paths do not start from this folder."""


def _records(path: Path, lines: Lines, exists: Callable[[str], bool]) -> Iterator[Record]:
    width = 0
    for number, line in lines:
        names = _split(line)
        absent = next((name for name in names if not exists(name)), None)
        if names != (line,) and exists(line):
            if absent is None and '"' not in line:
                raise CalispanError(
                    f"{path}: line {number} could be one file or {len(names)}, since all of those "
                    "exist. Put each path in double quotes."
                )
            names, absent = (line,), None
        if absent is not None:
            raise _NoSuchFileError(
                f"{path}: line {number}: there is no file '{without_secrets(absent)[:200]}'. "
                "Expected one path per model input, separated by spaces; put a path that has "
                "spaces in double quotes. If these are sentences, give --tokenizer."
            )
        if len(names) != (width := width or len(names)):
            raise CalispanError(
                f"{path}: line {number} has {plural(len(names), 'file')}, but line "
                f"{lines[0][0]} has {width}. Give one file per input on every line."
            )
        yield names


def _existence_test(folder: Path, lines: Lines) -> Callable[[str], bool]:
    if not is_remote(folder):
        return lambda name: os.path.isfile(os.path.join(folder, name))  # noqa: PTH113, PTH118
    listed = None
    with file_errors(folder), suppress(PermissionError):
        listed = set(files_under(folder)) if len(lines) > bucket.MOST_LOOKED_UP else None

    def exists(name: str) -> bool:
        # To those who may not list a bucket, S3 denies any object that is absent.
        with file_errors(folder), suppress(PermissionError):
            return "://" not in name and is_file(folder / name)
        return False

    return exists if listed is None else listed.__contains__


def _split(line: str) -> Record:
    return tuple(quoted or bare for quoted, bare in _LIST_ENTRY.findall(line))
