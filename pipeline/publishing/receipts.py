"""Receipts tell a job's next try which outputs it has changed already, so that none gets it twice.

Just before a job changes an output, it leaves a receipt beside it, with the output's stamp. If the
job dies, whoever locks the output next finds the stamp changed or not, and marks the receipt as
done or removes it. No other job can have come in between.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from calispan.pipeline.publishing.outputs import Output
from calispan.tasks.formats.zarr_io import attributes, unless_damaged
from calispan.tasks.storage.durable import write_whole
from calispan.tasks.storage.paths import delete, names_in, stamp


def path_of(output: Output, job: str) -> Path:
    return output.beside(f"{job}.receipt")


def announce(output: Output, job: str) -> None:
    _write(path_of(output, job), {"before": _state(output)})


def cover(output: Output, job: str, others: list[Output]) -> None:
    """Let one receipt stand for all of a job's outputs, so that one deletion can end the job."""
    _write(path_of(output, job), {"done": [str(each.target) for each in (output, *others)]})


def done(output: Output, job: str) -> list[str]:
    """The outputs that this one's receipt says were changed."""
    return list(_read(path_of(output, job)).get("done", ()))


def void_others(output: Output, job: str) -> None:
    """What those jobs wrote is gone once the output is overwritten."""
    for path, kind in _left_beside(output):
        if kind == "receipt" and path != path_of(output, job):
            delete(path)


def settle(output: Output) -> None:
    """Call this on taking the lock. It also removes whatever a killed job had staged."""
    left = list(_left_beside(output))
    # First, since a job that has lost its lease could still copy from there.
    for path in (path for path, kind in left if kind != "receipt"):
        delete(path)
    for path in (path for path, kind in left if kind == "receipt"):
        if "done" not in (receipt := _read(path)):
            if receipt and receipt["before"] != _state(output):
                _write(path, {"done": [str(output.target)]})
            else:
                delete(path)


def _left_beside(output: Output) -> Iterator[tuple[Path, str]]:
    name = re.escape(output.target.name)
    pattern = re.compile(rf"\.{name}\.(?:[0-9a-f]{{16}}\.)?(staged|receipt|receipt\.draft)")
    found = map(pattern.fullmatch, names_in(output.target.parent, f".{output.target.name}."))
    return ((output.target.with_name(match[0]), match[1]) for match in found if match)


def _state(output: Output) -> list[Any]:
    if not output.is_store:
        return stamp(output.target)
    found: dict[str, Any] = {}
    with unless_damaged():
        found = attributes(output.target)
    return [found.get("runs"), found.get("recordings")]


def _read(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _write(path: Path, receipt: dict[str, Any]) -> None:
    write_whole(path, json.dumps(receipt).encode())
