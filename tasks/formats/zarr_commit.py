"""Put a staged Zarr store in its place without renaming a folder, which a bucket cannot do.

A run store changes in one step: when its root attributes are written. Before that, only rows past
its last run and the group `pending` are touched, and no reader looks at those. After it, pending
arrays are read from that group until they have been copied to their place.
"""

import hashlib
from pathlib import Path

from calispan.tasks.formats.zarr_io import attributes, write_group
from calispan.tasks.formats.zarr_store import (
    BY_RUN,
    EDITION,
    PENDING,
    TENSOR_COLUMNS,
    UNFINISHED,
    mark,
)
from calispan.tasks.formats.zarr_writing import GROWS
from calispan.tasks.storage import bucket
from calispan.tasks.storage.durable import check_lease, flush_all, move_files, remove
from calispan.tasks.storage.paths import copy_file, files_under, is_remote, make_folder

_METADATA = "zarr.json"


def grows(staged: Path) -> bool:
    return bool(attributes(staged).get(GROWS))


def install(staged: Path, target: Path) -> None:
    new, old = attributes(staged), attributes(target)
    # An array's metadata goes last, so that it never speaks of a chunk that is not there.
    files = sorted(set(files_under(staged)) - {_METADATA}, key=lambda x: (x.endswith(_METADATA), x))
    if new.get("calispan_format") != "runs":
        remove(target / _METADATA)
        remove(target)
        move_files(staged, target, [*files, _METADATA])
        return
    if is_remote(staged):
        # An object's stamp follows from its content alone, so no single one tells stores apart.
        marks = sorted(bucket.stamps_under(staged).items())
        new[EDITION] = hashlib.sha256(repr(marks).encode()).hexdigest()[:16]
    names, growing = _arrays(files), new.pop(GROWS, False)
    if old.get("calispan_format") != "runs":
        remove(target)
    waiting = sorted(names - set(BY_RUN if growing else ())) if "runs" in old else []
    mark(target, finished=False)
    remove(target / PENDING)
    move_files(staged, target, [x for x in files if x.partition("/")[0] not in waiting])
    if waiting:
        write_group(target / PENDING, {})
        move_files(staged, target / PENDING, [x for x in files if x.partition("/")[0] in waiting])
        kept = ("tensor", *TENSOR_COLUMNS) if growing else ()
        new[PENDING] = {"waiting": waiting, "all": sorted({*names, *kept})}
    write_group(target, new)
    settle(target)


def settle(store: Path) -> None:
    """Copy any pending arrays to their place. It can be done again after a kill."""
    found = attributes(store)
    if pending := found.pop(PENDING, None):
        stale = _arrays(list(files_under(store))) - {*pending["all"], PENDING, UNFINISHED}
        for name in (*pending["waiting"], *stale):
            remove(store / name)
        for name in sorted(set(files_under(store / PENDING)) - {_METADATA}):
            check_lease(store)
            make_folder((store / name).parent)
            copy_file(store / PENDING / name, store / name)
        for name in pending["waiting"]:
            flush_all(store / name)
        write_group(store, found)
    if found.get("calispan_format") == "runs":
        remove(store / PENDING)


def _arrays(files: list[str]) -> set[str]:
    return {name.partition("/")[0] for name in files if "/" in name}
