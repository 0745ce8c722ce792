"""Compile the loops that NumPy cannot do quickly. They release the GIL."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic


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

LINE, AHEAD = 16, 1024
"""How many 32-bit values a cache line holds, and how many ahead of a loop to prefetch."""


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask for this entry's cache line. An index past the end does no harm.

    A loop that does much with each value otherwise waits for memory at every page.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(array)(context, builder, arguments[0]).data
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        address = builder.bitcast(builder.gep(start, [arguments[1]]), pointer)
        to_read, into_level_2, as_data = number(0), number(2), number(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [address, to_read, into_level_2, as_data])

    return numba.types.void(array, index), emit
