"""When garbage is collected: seldom, but always between the stages of a job on a large model."""

import ctypes
import gc
import platform
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command line imports this file, and must start without NumPy.
    from calispan.tasks.models.model import Loaded

_LARGE_BYTES = 16 * 2**20


def collect_less_often() -> None:
    """Only for a process of our own. With Python's default, a tenth of its time goes to this."""
    gc.set_threshold(10_000)


def release_memory(model: "Loaded") -> None:
    """Graphs hold their weights in cycles, and glibc keeps what each thread has freed."""
    if len(model.content) > _LARGE_BYTES:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
