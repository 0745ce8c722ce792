"""Choose where a job's tasks run: on this machine, or on a Dask cluster."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask.typing import Key

from calispan.pipeline.execution.cluster import Cluster, connect
from calispan.pipeline.execution.local import (
    LOCAL_SCHEDULERS,
    Graph,
    Receiver,
    count_workers,
    run_locally,
)
from calispan.tasks.core.errors import CalispanError, log
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.one_hdf5 import OneHdf5Source

_PROCESSES_FROM_SAMPLES = 10_000  # Where they repay their start-up.
_SMALL_SAMPLE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Local:
    name: str
    workers: int

    def run(
        self, graph: Graph, keys: Collection[Key], receive: Receiver, shared: Sequence[Path]
    ) -> None:
        run_locally(graph, keys, receive, self.name, self.workers)


Scheduler = Local | Cluster


@contextmanager
def open_scheduler(choice: Any, workers: int | None, dataset: Dataset) -> Iterator[Scheduler]:
    """`choice` is a local scheduler's name, an address, a Client, or None for the best guess."""
    if choice is None and "distributed" in sys.modules:
        with suppress(ValueError):
            choice = sys.modules["distributed"].Client.current()
    if choice is None:
        many = len(dataset) >= _PROCESSES_FROM_SAMPLES and count_workers(workers) > 1
        choice = "processes" if many and _threads_would_queue(dataset) else "threads"
    if choice in LOCAL_SCHEDULERS:
        yield Local(choice, count_workers(workers))
        return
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


def _threads_would_queue(dataset: Dataset) -> bool:
    """Whether much of each sample's time goes under the GIL or h5py's lock."""
    if dataset.model_inputs:
        return dataset.sample_bytes < _SMALL_SAMPLE_BYTES
    return isinstance(dataset.source, OneHdf5Source)
