"""Let a scheduler stop its worker threads between samples, since threads cannot be killed."""

import threading

from calispan.tasks.support.interrupts import check_not_interrupted

_worker = threading.local()


def stop_when(event: threading.Event) -> None:
    """Call this in a worker thread as it starts."""
    _worker.stop = event


def check_not_stopped() -> None:
    check_not_interrupted()
    event = getattr(_worker, "stop", None)
    if event is not None and event.is_set():
        raise KeyboardInterrupt
