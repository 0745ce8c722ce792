"""Run a graph on this machine, with one of Dask's own schedulers."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import dask
import dask.multiprocessing
import dask.threaded
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.optimization import cull
from dask.system import cpu_count
from dask.typing import Key

from calispan.pipeline.execution.job import Job
from calispan.tasks.inference.workbench import keep_workbenches
from calispan.tasks.support.errors import CalispanError, ResourceError, at_least
from calispan.tasks.support.memory import collect_less_often
from calispan.tasks.support.stopping import stop_when

Tasks = Mapping[Key, Any]
LOCAL_SCHEDULERS = ("sync", "threads", "processes")


def count_workers(workers: int | None) -> int:
    """By default, what Dask is configured with, or the cores that affinity and quotas leave us."""
    at_least(1, workers=workers)
    return workers or int(dask.config.get("num_workers", None) or cpu_count())


@dataclass(frozen=True)
class Local:
    choice: Any
    """One of `LOCAL_SCHEDULERS`, a function or an executor; or None, to suit each job."""
    workers: int
    processes: "Processes | None" = None
    """Those that all jobs of a command share. Without them, each job starts its own."""

    is_remote: ClassVar[bool] = False

    def compute(
        self,
        job: Job[Any],
        tasks: Tasks,
        root: Key,
        watched: Sequence[Key],
        finished: Callable[[Key], object],
        shared: Sequence[Path],
    ) -> Any:
        tasks, _ = cull(tasks, [root])
        workers = max(1, min(self.workers, len(watched)))
        choice = self.choice or ("processes" if job.needs_processes and workers > 1 else "threads")
        with Callback(posttask=lambda key, *_: finished(key)):
            if choice == "sync":
                return dask.get(tasks, root)  # type: ignore[attr-defined]
            if choice == "threads":
                with _threads(workers) as pool:
                    return dask.threaded.get(tasks, root, pool=pool)
            if choice == "processes":
                with ExitStack() as stack:
                    processes = self.processes or stack.enter_context(closing(Processes()))
                    pool = stack.enter_context(processes.pool(workers))
                    options = {"optimize_graph": False, "chunksize": 1}
                    return dask.multiprocessing.get(tasks, root, pool=pool, **options)
            return Delayed(root, tasks).compute(scheduler=choice, optimize_graph=False)


@contextmanager
def _threads(workers: int) -> Iterator[Executor]:
    stop = threading.Event()
    with ThreadPoolExecutor(workers, "calispan", stop_when, (stop,)) as executor:
        try:
            yield executor
        finally:
            stop.set()


class Processes:
    """A pool that starts when it is first needed, and again after a job has failed."""

    def __init__(self) -> None:
        self._executor: Any = None
        self._workers = 0

    @contextmanager
    def pool(self, workers: int) -> Iterator[Executor]:
        # Unlike multiprocessing, loky does not run the user's script again in each worker.
        from loky import ProcessPoolExecutor

        if self._workers < workers:
            self.close()
            one_thread = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
            self._workers, self._executor = (
                workers,
                ProcessPoolExecutor(
                    workers, initializer=_start_process, initargs=(os.getpid(),), env=one_thread
                ),
            )
        finished = False
        try:
            yield self._executor
            finished = True
        except (CalispanError, MemoryError) as error:
            # Unless tblib is installed, Dask wraps an error, and adds the traceback to its message.
            raise getattr(error, "exception", error) from None
        except BrokenExecutor as error:
            raise ResourceError(
                "A worker process died, perhaps for lack of memory. Try again with fewer --workers."
            ) from error
        finally:
            if not finished:
                self.close(kill=True)

    def close(self, kill: bool = False) -> None:
        executor, self._executor, self._workers = self._executor, None, 0
        if executor:
            executor.shutdown(wait=kill, kill_workers=kill)


def _start_process(parent: int) -> None:
    keep_workbenches()
    collect_less_often()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C for the whole group.

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
