"""Choose where a job's tasks run: on this machine, or on a Dask cluster."""

import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from typing import Any

import dask

from calispan.pipeline.execution.cluster import Cluster, connect
from calispan.pipeline.execution.local import LOCAL_SCHEDULERS, Local, Processes, count_workers
from calispan.tasks.support.errors import CalispanError, log, refuse_secrets

Scheduler = Local | Cluster
_DASKS_NAMES = {
    "synchronous": "sync",
    "single-threaded": "sync",
    "threading": "threads",
    "multiprocessing": "processes",
}


@contextmanager
def open_scheduler(
    choice: Any, workers: int | None, use_current_client: bool = False
) -> Iterator[Scheduler]:
    """`choice` is a local scheduler's name, an address, a Client, or None for the default."""
    if choice is None:
        choice = _configured()
    if choice is None and use_current_client and "distributed" in sys.modules:
        with suppress(ValueError):
            choice = sys.modules["distributed"].Client.current()
    choice = _local_name(choice) or choice
    if choice in (None, *LOCAL_SCHEDULERS) or _runs_graphs(choice):
        with closing(Processes()) as processes:
            yield Local(choice, count_workers(workers), processes)
        return
    refuse_secrets(choice if isinstance(choice, str) else "")
    if not (hasattr(choice, "nthreads") or "://" in str(choice)):
        raise CalispanError(
            f"Unknown scheduler '{choice}'. Use {', '.join(LOCAL_SCHEDULERS)} or tcp://HOST:PORT."
        )
    if workers:
        log.info("The number of workers is ignored: the job uses the whole cluster.")
    if isinstance(choice, str):
        with connect(choice) as cluster:
            yield cluster
    else:
        yield Cluster(choice)


def _configured() -> Any:
    """The local scheduler in Dask's configuration. A Client names itself there too, unasked."""
    found = dask.config.get("scheduler", None)
    return found if _runs_graphs(found) else _local_name(found)


def _local_name(choice: Any) -> str | None:
    name = choice.lower() if isinstance(choice, str) else ""
    return name if name in LOCAL_SCHEDULERS else _DASKS_NAMES.get(name)


def _runs_graphs(choice: Any) -> bool:
    return callable(choice) or isinstance(choice, Executor)
