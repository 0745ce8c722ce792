"""What this machine's processor is good at."""

import platform
from functools import cache


@cache
def has_int8_products() -> bool:
    """On x86 that takes VNNI. Without it, XNNPACK's int8 products are slower than float ones."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    from llvmlite.binding import get_host_cpu_features

    return any(present and "vnni" in name for name, present in get_host_cpu_features().items())
