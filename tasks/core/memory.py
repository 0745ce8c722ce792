"""Give memory back between the stages of a job on a large model."""

import ctypes
import gc
import platform

from calispan.tasks.core.model import Loaded

_LARGE_BYTES = 16 * 2**20


def release_memory(model: Loaded) -> None:
    """Graphs hold their weights in cycles, and glibc keeps what each thread has freed."""
    if len(model.content) > _LARGE_BYTES:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
