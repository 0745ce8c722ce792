"""Run a graph on dask.distributed, with a clear error wherever it could otherwise hang."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask
from dask.typing import Key
from dask.utils import parse_timedelta

from calispan.pipeline.execution.job import Job
from calispan.pipeline.execution.local import Tasks
from calispan.tasks.support.errors import (
    CalispanError,
    InterruptedJobError,
    ResourceError,
    log,
    require,
)

_POLL_SECONDS, _CHECK_SECONDS = 0.02, 0.5


class Cluster:
    is_remote = True

    def __init__(self, client: Any) -> None:
        self._client = client
        self._name = f"the cluster at {client.scheduler.address}" if client.scheduler else "cluster"
        self._checked: set[str] = set()
        self._empty_since: float | None = None

    @property
    def workers(self) -> int | None:
        with self._explained():
            return sum(self._client.nthreads().values()) or None

    def compute(
        self,
        job: Job[Any],
        tasks: Tasks,
        root: Key,
        watched: Sequence[Key],
        finished: Callable[[Key], object],
        shared: Sequence[Path],
    ) -> Any:
        """`finished` hears of the `watched` tasks. Every worker must see the `shared` paths."""
        from distributed import as_completed

        self._checked.clear()
        with self._explained():
            self._check_installed("The scheduler", self._client.run_on_scheduler(_version_probe()))
            if not self._check_workers(shared):
                log.info(f"Waiting up to {_patience():g} s for {self._name} to get a worker.")
            with warnings.catch_warnings():
                # Models travel in the graph, so the scheduler can resend them to new workers.
                warnings.filterwarnings("ignore", "Sending large graph")
                last, *chunks = self._client.get(tasks, [root, *watched], sync=False)
            try:
                self._wait(last, as_completed(chunks, loop=self._client.loop), finished, shared)
                result = self._result(last, shared)
            finally:
                # Dask then drops the job's tasks, and with them its models.
                for future in (last, *chunks):
                    future.release()
        for key in watched:
            finished(key)
        return result

    def _wait(
        self, last: Any, chunks: Any, finished: Callable[[Key], object], shared: Sequence[Path]
    ) -> None:
        next_check = time.monotonic() + _CHECK_SECONDS
        while not last.done():
            time.sleep(_POLL_SECONDS)
            for future in chunks.next_batch(block=False):
                if future.status == "finished":
                    finished(future.key)
                    future.release()  # Its part now lasts only until it is merged.
            if time.monotonic() > next_check:
                self._check_workers(shared)
                next_check = time.monotonic() + _CHECK_SECONDS

    def _result(self, future: Any, shared: Sequence[Path]) -> Any:
        # If the result's worker has just died, it is pending again, perhaps with no worker left.
        while True:
            if future.status != "finished":
                self._check_workers(shared)  # A worker that joined late may be the cause.
            try:
                return future.result(timeout=_patience())
            except TimeoutError:
                self._check_workers(shared)
            except CancelledError as error:
                self._check_workers(shared)  # This fails if the scheduler is gone.
                raise InterruptedJobError(
                    f"The job's tasks were cancelled on {self._name}, as a restart does."
                ) from error

    def _check_workers(self, shared: Sequence[Path]) -> bool:
        """Check workers that are new, and say whether there are any at all."""
        workers = set(self._client.nthreads())
        if not workers:
            self._empty_since = self._empty_since or time.monotonic()
            if time.monotonic() - self._empty_since > _patience():
                raise ResourceError(
                    f"There has been no worker in {self._name} for {_patience():g} s. Start some "
                    "with `dask worker`, or raise DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT."
                )
            return False
        self._empty_since = None
        if new := sorted(workers - self._checked):
            ask = {"workers": new, "on_error": "ignore"}  # One may die while it is asked.
            for worker, found in self._client.run(_version_probe(), **ask).items():
                self._check_installed(f"Worker {worker}", found)
            for path in shared:
                for worker, seen in self._client.run(os.path.exists, str(path), **ask).items():
                    if not seen:
                        raise ResourceError(
                            f"Worker {worker} cannot see {path}. Put it on storage that every "
                            "worker mounts at that same path, or in a bucket."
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
