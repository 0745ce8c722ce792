"""Keep matrix products on one thread. More would compete with the workers, and can change bits."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_lock, _limit, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def one_thread() -> Iterator[None]:
    """The limit holds for the whole process, so the last thread to leave lifts it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(
                _controller("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
            )
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@cache
def _controller(with_scipy: bool) -> Any:
    """It knows only the libraries that are loaded, and SciPy brings its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
