"""Try a quantized model in a process of its own first, where a runtime can abort on one.

LiteRT's integer kernels end the whole process if they meet scales that they cannot handle.
"""

import pickle
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.model import Loaded

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve()"


class Guard:
    """It is spent once a model has ended its process."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE.format(__name__), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, _stop, self._process)
        self._started = self._answers()

    def check(self, loaded: Loaded, inputs: Sequence[NDArray[Any]]) -> None:
        if not self._started:
            return
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(pickle.dumps((loaded, list(inputs))))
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
        loaded, inputs = pickle.load(sys.stdin.buffer)
        with suppress(Exception):  # The caller meets the same error, and explains it.
            open_session(loaded, Probes(as_stored=True)).run(inputs)
