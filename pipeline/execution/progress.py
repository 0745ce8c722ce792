"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress(
    enabled: bool, verb: str, total: int, done: int = 0, unit: str = "samples"
) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes how many more are done."""
    if not enabled:
        yield lambda count: None
    elif sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        from tqdm import tqdm

        with tqdm(desc=verb, total=total, initial=done, unit=f" {unit}", leave=False) as bar:
            yield bar.update
    else:
        yield _LogLines(verb, total, done, unit).update


class _LogLines:
    def __init__(self, verb: str, total: int, done: int, unit: str) -> None:
        self._verb, self._total, self._done, self._unit = verb, total, done, unit
        self._next_line = 0.0
        self._stream = sys.stderr  # A quantizer in another thread may be redirecting it later.

    def update(self, count: int) -> None:
        self._done += count
        if time.monotonic() >= self._next_line or self._done == self._total:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            line = (
                f"{self._done:,} of {self._total:,} {self._unit} ({self._done / self._total:.0%})"
            )
            print(f"{self._verb}: {line}", file=self._stream, flush=True)
