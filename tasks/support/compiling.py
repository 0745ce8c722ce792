"""Compile the loops that NumPy cannot do quickly. They release the GIL."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, **options)
    except RuntimeError:  # No folder is writable, as in some containers.
        return numba.njit(function, nogil=True, **options)


for_finite_values = partial(compiled, fastmath={"nnan", "ninf", "nsz", "reassoc"})
"""The compiler may then add in several lanes. The order is still the same in every call.

Numba compiles `**` once for all loops, with the flags of the first to use it. So a loop that must
see a NaN multiplies instead.
"""
inlined = partial(compiled, inline="always")
