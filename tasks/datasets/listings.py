"""Which files are samples: those under a folder, or those in one of ONE's list files."""

import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from natsort import natsorted, ns

from calispan.tasks.core.errors import CalispanError, file_errors, plural
from calispan.tasks.datasets.files import Record
from calispan.tasks.formats.zarr_io import is_store_name
from calispan.tasks.storage.paths import files_under, is_remote, open_binary

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_LIST_ENTRY = re.compile(r'"([^"]+)"|(\S+)')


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
    with file_errors(path), io.TextIOWrapper(open_binary(path), "utf-8-sig") as file:
        lines = [(number, line.strip()) for number, line in enumerate(file, 1) if line.strip()]
    if any("\0" in line for _, line in lines):
        raise UnicodeError
    return lines


def read_list(path: Path) -> tuple[Path, list[Record]]:
    """The folder that a list's paths start from, and each line's paths."""
    try:
        lines = read_lines(path)
    except UnicodeError:
        raise CalispanError(
            f"{path}: not a dataset. Give an .h5, .npy, .npz or .zarr file, a folder, or a list "
            "of files saved as UTF-8 text."
        ) from None
    if not lines:
        raise CalispanError(f"{path}: lists no files. Put each sample's files on one line.")
    # ONE resolves paths from the working directory; people also write them from the list's own.
    homes = [path.parent] if is_remote(path) else [Path.cwd(), path.absolute().parent]
    tests = {home: _existence_test(home) for home in homes}
    folder = next((x for x in homes if _entries(tests[x], lines[0][1])[1] is None), homes[0])
    records: list[Record] = []
    for number, line in lines:
        names, absent = _entries(tests[folder], line)
        if absent is not None:
            raise CalispanError(
                f"{path}: line {number}: there is no file '{absent[:200]}'. Expected one path per "
                "model input, separated by spaces; put a path that has spaces in double quotes. "
                "If these are sentences, give --tokenizer."
            )
        if records and len(names) != len(records[0]):
            raise CalispanError(
                f"{path}: line {number} has {plural(len(names), 'file')}, but line "
                f"{lines[0][0]} has {len(records[0])}. Give one file per input on every line."
            )
        records.append(names)
    return folder, records


def _existence_test(folder: Path) -> Callable[[str], bool]:
    if is_remote(folder):
        with file_errors(folder):
            return set(files_under(folder)).__contains__
    return lambda name: os.path.isfile(os.path.join(folder, name))  # noqa: PTH113, PTH118


def _entries(exists: Callable[[str], bool], line: str) -> tuple[Record, str | None]:
    """A line's paths, and the first that is not a file."""
    if exists(line):
        return (line,), None
    names = tuple(quoted or bare for quoted, bare in _LIST_ENTRY.findall(line))
    return names, next((name for name in names if not exists(name)), None)
