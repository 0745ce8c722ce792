"""A source that cuts or joins the items of another, and so has the same files."""

from collections.abc import Iterator
from pathlib import Path

from calispan.tasks.datasets.source import Source

SAME_SHARE = 1e-2
"""Float arithmetic in another order differs by far less than this share of the largest value."""


class Wrapping(Source):
    inner: Source

    def paths(self) -> Iterator[Path]:
        return self.inner.paths()

    def shared_paths(self) -> Iterator[Path]:
        return self.inner.shared_paths()

    def fingerprint(self) -> str:
        return self.inner.fingerprint()

    def lasting_fingerprint(self) -> str:
        return self.inner.lasting_fingerprint()

    def stamp(self) -> str:
        return self.inner.stamp()
