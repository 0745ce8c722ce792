"""Keep LiteRT's greeting off the user's terminal."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_greeting_lock = threading.Lock()
_greeted = threading.Event()


@contextmanager
def without_greeting() -> Iterator[None]:
    """Drop the INFO line that LiteRT's C++ prints once per process, and pass on the rest."""
    with _greeting_lock:
        if not _greeted.is_set():
            _greeted.set()
            with tempfile.TemporaryFile() as captured:
                stderr = os.dup(2)
                os.dup2(captured.fileno(), 2)
                try:
                    yield
                finally:
                    os.dup2(stderr, 2)
                    os.close(stderr)
                    captured.seek(0)
                    os.write(2, b"".join(x for x in captured if not x.startswith(b"INFO: ")))
            return
    yield
