"""Call a function in a process of its own. Toolchains abort, print, and load libraries."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve()"


class Called(NamedTuple):
    result: Any
    """None if it failed."""
    printed: str

    @property
    def last_words(self) -> str:
        return self.printed.strip().rpartition("\n")[2].strip()[:300] or "it crashes"


def call_apart(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Called]:
    """Once for each tuple of arguments, in an empty folder. After a crash, the rest go on."""
    found: list[Called] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        while len(found) < len(calls):
            subprocess.run(
                [sys.executable, "-c", _SERVE.format(__name__), *map(os.path.abspath, sys.path)],
                input=pickle.dumps((function, list(enumerate(calls))[len(found) :])),
                capture_output=True,
                cwd=folder,
                check=False,
            )
            for number in range(len(found), len(calls)):
                log, saved = folder / f"{number}.log", folder / f"{number}.result"
                printed = log.read_text(errors="replace") if log.exists() else ""
                found.append(
                    Called(pickle.loads(saved.read_bytes()) if saved.exists() else None, printed)
                )
                if not saved.exists():
                    break
    return found


def serve() -> None:
    function, calls = pickle.load(sys.stdin.buffer)
    for number, arguments in calls:
        with Path(f"{number}.log").open("wb") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        try:
            result = function(*arguments)
        except Exception as error:  # They raise all kinds.
            result = None
            print(" ".join(str(error).split()))
        sys.stdout.flush()
        Path(f"{number}.result").write_bytes(pickle.dumps(result))
