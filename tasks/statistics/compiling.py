"""Compile the loops that NumPy cannot do quickly. They release the GIL."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # No folder is writable, as in some containers.
        return numba.njit(function, nogil=True)
