"""What a worker thread builds once and keeps from one chunk to the next."""

import threading
from typing import TYPE_CHECKING

from calispan.tasks.backends import with_content
from calispan.tasks.chunk.probe import Observer
from calispan.tasks.core.model import Loaded, Model

if TYPE_CHECKING:
    from calispan.tasks.statistics.counting import Counter

_kept = threading.local()


def worker_observer(model: Model, content: bytes | None, expose_all: bool) -> Observer:
    """Without `content`, the model's file is read."""
    observer: Observer | None = getattr(_kept, "observer", None)
    if not observer or (observer.model.digest, observer.expose_all) != (model.digest, expose_all):
        loaded = Loaded(model, content) if content else with_content(model)
        observer = _kept.observer = Observer(loaded, expose_all)
    return observer


def worker_counter(tensors: int) -> "Counter":
    """An empty counter."""
    from calispan.tasks.statistics.counting import Counter

    counter: Counter | None = getattr(_kept, "counter", None)
    if not counter or counter.tensors != tensors:
        counter = _kept.counter = Counter(tensors)
    counter.drain()  # A chunk that failed leaves its counts behind.
    return counter


def release_worker() -> None:
    vars(_kept).clear()
