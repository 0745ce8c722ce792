"""How runs were made. A run store keeps one such note for each job that added to it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from calispan.tasks.core.errors import warn

Recording = Mapping[str, Any]


def warn_about_preprocessing(
    earlier: Sequence[Recording], added: Sequence[Recording], label: str
) -> None:
    steps = ((x.get("preprocessing"), y.get("preprocessing")) for x, y in _pairs(earlier, added))
    if odd := next(((old, new) for old, new in steps if old and new and old != new), None):
        warn(f"{label}: the preprocessing differs. Some runs had {odd[0]}. Others have {odd[1]}.")


def warn_if_unlike(earlier: Sequence[Recording], added: Sequence[Recording], label: str) -> None:
    """For an append. Either is allowed, but is more often a mistake."""
    warn_about_preprocessing(earlier, added, label)
    same = (y for x, y in _pairs(earlier, added) if x.get("fingerprint") == y.get("fingerprint"))
    if found := next(same, None):
        warn(
            f"{label}: already holds the same samples of {found.get('dataset')}. They count twice."
        )


def _pairs(earlier: Sequence[Recording], added: Sequence[Recording]) -> Iterator[tuple[Any, Any]]:
    return ((x, y) for x in earlier for y in added if x.get("signature") == y.get("signature"))
