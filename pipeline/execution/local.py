"""Run a graph's tasks on this machine, handing over each result as it is finished."""

import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from dask.callbacks import Callback
from dask.local import get_async, synchronous_executor
from dask.system import cpu_count
from dask.typing import Key

from calispan.tasks.chunk.stopping import stop_when
from calispan.tasks.chunk.workbench import release_worker
from calispan.tasks.core.errors import ResourceError, at_least

Graph = Mapping[Key, Any]
Receiver = Callable[[Key, Any], object]
LOCAL_SCHEDULERS = ("sync", "threads", "processes")


def count_workers(workers: int | None) -> int:
    """By default, the cores that affinity and the container's quota leave us."""
    at_least(1, workers=workers)
    return workers or int(cpu_count())


def run_locally(
    graph: Graph, keys: Collection[Key], receive: Receiver, scheduler: str, workers: int
) -> None:
    wanted = {key: position for position, key in enumerate(keys)}

    def start_in_order(_graph: Any, state: Any) -> None:
        # Dask takes from the end of this list. In order, the first bad sample is the one named.
        state["ready"].sort(key=lambda key: -wanted.get(key, len(wanted)))

    def hand_over(key: Key, result: Any, _graph: Any, state: Any, _worker: Any) -> None:
        if key in wanted:
            receive(key, result)
            state["cache"][key] = None  # Dask would keep every result until the end.

    workers = 1 if scheduler == "sync" else max(1, min(workers, len(keys)))
    pool = {"sync": _this_thread, "threads": _threads, "processes": _processes}[scheduler]
    callbacks = [
        Callback(start_state=start_in_order, posttask=hand_over)._callback,
        *Callback.active,
    ]
    with pool(workers) as executor:
        get_async(executor.submit, workers, graph, list(keys), chunksize=1, callbacks=callbacks)


@contextmanager
def _this_thread(workers: int) -> Iterator[Executor]:
    try:
        yield synchronous_executor
    finally:
        release_worker()


@contextmanager
def _threads(workers: int) -> Iterator[Executor]:
    stop = threading.Event()
    with ThreadPoolExecutor(workers, "calispan", stop_when, (stop,)) as executor:
        try:
            yield executor
        finally:
            stop.set()


@contextmanager
def _processes(workers: int) -> Iterator[Executor]:
    # Unlike multiprocessing, loky does not run the user's script again in each worker.
    from loky import ProcessPoolExecutor

    one_thread = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    executor = ProcessPoolExecutor(
        workers, initializer=_start_process, initargs=(os.getpid(),), env=one_thread
    )
    finished = False
    try:
        yield executor
        finished = True
    except BrokenExecutor as error:
        raise ResourceError(
            "A worker process died, perhaps for lack of memory. Try again with fewer --workers."
        ) from error
    finally:
        executor.shutdown(wait=not finished, kill_workers=not finished)


def _start_process(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C for the whole group.

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
