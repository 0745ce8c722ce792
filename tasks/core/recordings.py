"""How runs were made. A run store keeps one such note for each job that added to it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from calispan.tasks.core.selection import parse_indices

Recording = Mapping[str, Any]

_PREPARATION = ("preprocessing", "state", "signature")


def preparations(recordings: Sequence[Recording]) -> list[dict[str, str]]:
    """The little of each note that ONE's formats keep: how its samples were prepared."""
    found = ({key: x.get(key, "") for key in _PREPARATION} for x in recordings)
    distinct = {tuple(x.values()): x for x in found if x["preprocessing"] or x["state"]}
    return list(distinct.values())


def other_preparation(earlier: Sequence[Recording], added: Sequence[Recording]) -> str:
    """How the two differ, in words, or ""."""
    for old, new in _pairs(earlier, added):
        if old.get("preprocessing") and new.get("preprocessing") not in ("", old["preprocessing"]):
            return (
                f"the preprocessing differs. Some runs had {old['preprocessing']}. Others have "
                f"{new['preprocessing']}"
            )
        if "state" in old and new.get("state", old["state"]) != old["state"]:
            return "some runs were recorded with --state stream, and others not"
    return ""


def share_samples(earlier: Sequence[Recording], added: Sequence[Recording]) -> bool:
    """Whether two jobs read some of the same samples from the very same data."""
    for old, new in _pairs(earlier, added):
        if "source" in old and old["source"] == new.get("source"):
            spans = sorted(parse_indices(f"{old['chosen']},{new['chosen']}"), key=lambda x: x.start)
            if any(second.start < first.stop for first, second in pairwise(spans)):
                return True
    return False


def _pairs(earlier: Sequence[Recording], added: Sequence[Recording]) -> Iterator[tuple[Any, Any]]:
    return ((x, y) for x in earlier for y in added if x.get("signature") == y.get("signature"))
