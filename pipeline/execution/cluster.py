"""Run a graph on dask.distributed, with a clear error wherever it could otherwise hang."""

import os
import queue
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask
from dask.typing import Key
from dask.utils import parse_timedelta

from calispan.pipeline.execution.local import Graph, Receiver
from calispan.tasks.core.errors import CalispanError, ResourceError, log, require

_POLL_SECONDS = 0.5


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._name = f"the cluster at {client.scheduler.address}" if client.scheduler else "cluster"
        self._checked: set[str] = set()
        self._last_worker_seen = time.monotonic()

    @property
    def workers(self) -> int | None:
        with self._explained():
            return sum(self._client.nthreads().values()) or None

    def run(
        self, graph: Graph, keys: Collection[Key], receive: Receiver, shared: Sequence[Path]
    ) -> None:
        """`shared` are the paths that every worker must see."""
        with self._explained():
            self._check_installed("The scheduler", self._client.run_on_scheduler(_version_probe()))
            if not self._check_workers(shared):
                log.info(f"Waiting up to {_patience():g} s for {self._name} to get a worker.")
            with warnings.catch_warnings():
                # The model travels in the graph, so the scheduler can resend it to new workers.
                warnings.filterwarnings("ignore", "Sending large graph")
                futures = dict(
                    zip(keys, self._client.get(graph, list(keys), sync=False), strict=True)
                )
        finished: queue.Queue[Key] = queue.Queue()
        for future in futures.values():
            future.add_done_callback(lambda done: finished.put(done.key))
        try:
            while futures:
                key = self._next(finished, shared)
                with self._explained():
                    if futures[key].status == "error":
                        self._check_workers(shared)  # A worker that joined late may be the cause.
                    result = self._result(futures[key], shared)
                futures.pop(key).release()
                receive(key, result)
        finally:
            if futures and self._client.status == "running":
                self._client.cancel(list(futures.values()))

    def _next(self, finished: "queue.Queue[Key]", shared: Sequence[Path]) -> Key:
        while True:
            try:
                return finished.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                with self._explained():
                    self._check_workers(shared)

    def _result(self, future: Any, shared: Sequence[Path]) -> Any:
        # If the result's worker has just died, it is pending again, perhaps with no worker left.
        while True:
            try:
                return future.result(timeout=_patience())
            except TimeoutError:
                self._check_workers(shared)

    def _check_workers(self, shared: Sequence[Path]) -> bool:
        """Check workers that are new, and say whether there are any at all."""
        workers = set(self._client.nthreads())
        if not workers:
            if time.monotonic() - self._last_worker_seen > _patience():
                raise ResourceError(
                    f"There has been no worker in {self._name} for {_patience():g} s. Start some "
                    "with `dask worker`, or raise DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT."
                )
            return False
        self._last_worker_seen = time.monotonic()
        if new := sorted(workers - self._checked):
            ask = {"workers": new, "on_error": "ignore"}  # One may die while it is asked.
            for worker, found in self._client.run(_version_probe(), **ask).items():
                self._check_installed(f"Worker {worker}", found)
            for path in shared:
                for worker, seen in self._client.run(os.path.exists, str(path), **ask).items():
                    if not seen:
                        raise ResourceError(
                            f"Worker {worker} cannot see {path}. Put it on storage that every "
                            "worker mounts at that same path."
                        )
            self._checked.update(new)
        return True

    def _check_installed(self, who: str, found: str) -> None:
        wanted = version("calispan")
        if found != wanted:
            state = f"has calispan {found}" if found else "lacks calispan"
            raise ResourceError(f"{who} {state}. Install calispan {wanted} there, and restart it.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except CalispanError:
            raise
        except KilledWorker as error:
            raise ResourceError(
                f"One chunk killed several workers of {self._name}, perhaps for lack of memory. "
                "Give workers more memory or fewer threads."
            ) from error
        except (Exception, CancelledError) as error:
            raise ResourceError(
                f"The job failed on {self._name} ({type(error).__name__}: {error}). "
                "Check that the scheduler is up, and read its log and the workers'."
            ) from error


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    distributed = require("distributed", "distributed")
    attempt: Future[Any] = Future()

    def try_to_connect() -> None:
        try:
            attempt.set_result(
                distributed.Client(address, set_as_default=False, timeout=_patience())
            )
        except Exception as error:
            attempt.set_exception(error)

    # Client's own timeout does not cover a server that accepts the call and says nothing.
    threading.Thread(target=try_to_connect, daemon=True).start()
    try:
        client = attempt.result(_patience() + 1)
    except Exception as error:
        raise ResourceError(
            f"No Dask scheduler answers at {address} ({str(error) or 'timed out'}). "
            "Check the address, or start one with `dask scheduler`."
        ) from error
    with client:
        yield Cluster(client)


def _patience() -> float:
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


def _version_probe() -> Any:
    # A nested function is pickled by value, so it runs where calispan is not installed.
    def probe() -> str:
        import importlib.metadata

        try:
            importlib.import_module("calispan")
            return importlib.metadata.version("calispan")
        except ImportError:
            return ""

    return probe
