"""Write so that a kill or a power cut leaves the old file or the new one, and never a mix."""

from collections.abc import Callable
from pathlib import Path

from calispan.tasks.storage.lease import lease_on
from calispan.tasks.storage.paths import (
    copy_file,
    delete,
    files_under,
    flush,
    is_remote,
    make_folder,
)
from calispan.tasks.support.threads import in_threads


def flush_all(path: Path) -> None:
    if not is_remote(path):
        in_threads(flush, list(path.rglob("*")) if path.is_dir() else [path])


def write_whole(path: Path, content: bytes) -> None:
    """For a file that has one writer at a time."""
    if is_remote(path):
        upload(path, lambda draft: draft.write_bytes(content))
        return
    check_lease(path, thoroughly=True)
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.write_bytes(content)
        flush(draft)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def upload(path: Path, write: Callable[[Path], object]) -> None:
    """Put an object in place, in such a way that a job which has lost its lease cannot."""
    if not (lease := lease_on(path)):
        write(path)
        return
    with lease.draft() as draft:
        write(draft)
        lease.check(thoroughly=True)
        copy_file(draft, path)


def check_lease(path: Path, thoroughly: bool = False) -> None:
    if lease := lease_on(path):
        lease.check(thoroughly)


def remove(path: Path) -> None:
    """Delete part of an output."""
    check_lease(path)
    delete(path)


def move_files(source: Path, target: Path, names: list[str] | None = None) -> None:
    """Each file takes its place in one step. In a bucket they are copied, and so also stay."""
    for name in sorted(files_under(source)) if names is None else names:
        check_lease(target)
        if is_remote(target):
            copy_file(source / name, target / name)
        else:
            make_folder((target / name).parent)
            (source / name).replace(target / name)
