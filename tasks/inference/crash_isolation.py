"""Try a quantized model in a process of its own first, where a runtime can abort on one.

LiteRT's integer kernels end the whole process if they meet scales that they cannot handle.
"""

import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import CalispanError

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve()"

# Starting one takes longer than most checks, and a search scores its models in many short jobs.
_IDLE_SECONDS = 5
_idle: list["_Guard"] = []


def check_survives(loaded: ModelFiles, inputs: Sequence[NDArray[Any]], how: Probes) -> None:
    try:
        guard = _idle.pop()
        guard.dismissal.cancel()
    except IndexError:
        guard = _Guard()
    guard.check(loaded, inputs, how)
    guard.dismissal = timer = threading.Timer(_IDLE_SECONDS, _dismiss, [weakref.ref(guard)])
    timer.daemon = True
    _idle.append(guard)
    timer.start()


def _dismiss(reference: "weakref.ref[_Guard]") -> None:
    with suppress(ValueError):  # Another thread has just taken it.
        if guard := reference():
            _idle.remove(guard)


class _Guard:
    """It is spent once a model has ended its process."""

    dismissal: threading.Timer

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE.format(__name__), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C in a notebook must not pass for a crash later.
        )
        weakref.finalize(self, _stop, self._process)
        self._started = self._answers()

    def check(self, loaded: ModelFiles, inputs: Sequence[NDArray[Any]], how: Probes) -> None:
        if not self._started:
            return
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(pickle.dumps((loaded, list(inputs), how)))
            self._process.stdin.flush()
        if not self._answers():
            raise CalispanError(f"{loaded.model.label}: it crashes the runtime.")

    def _answers(self) -> bool:
        return bool(self._process.stdout and self._process.stdout.read(1))


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError, ValueError):
        process.communicate()


def serve() -> None:
    with suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        print(end=".", flush=True)
        loaded, inputs, how = pickle.load(sys.stdin.buffer)
        with suppress(Exception):  # The caller meets the same error, and explains it.
            open_session(loaded, how).run(inputs)
