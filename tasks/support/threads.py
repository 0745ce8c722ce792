"""Helpers for work in threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")
_THREADS, _TRIES = 3, 5


def in_threads(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """For work that releases the GIL, such as compressing or waiting for a disk.

    After an error or an interrupt, the pieces that have not begun are dropped.
    """
    if len(pieces) < 2:
        return list(map(work, pieces))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, pieces))


def parse_npy(read: Callable[[IO[bytes]], Result], stream: IO[bytes]) -> Result:
    """NumPy reads a header with `ast`, which in Python 3.11 fails now and then among threads."""
    start = stream.tell()
    for _ in range(_TRIES):
        with suppress(SystemError):
            return read(stream)
        stream.seek(start)
    return read(stream)
