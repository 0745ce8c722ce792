"""When garbage is collected: seldom, but always between the stages of a job on a large model."""

import ctypes
import gc
import platform


def collect_less_often() -> None:
    """Only for a process of our own. With Python's default, a tenth of its time goes to this."""
    gc.set_threshold(10_000)


def release_memory() -> None:
    """Graphs hold their weights in cycles, and glibc keeps what each thread has freed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
