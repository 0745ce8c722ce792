"""Ctrl-C and SIGTERM: never lost, held back over a few renames, and ignored once all is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class _Program:
    running: bool = False
    interrupted: bool = False
    finished: bool = False


_program = _Program()


@contextmanager
def interruptible(then_exits: bool) -> Iterator[None]:
    """For a program's whole run. SIGTERM, which batch systems send, then acts as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        if not _program.finished:
            _program.interrupted = True
            raise KeyboardInterrupt

    ignored = {number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_IGN}
    _program.running = True
    _program.interrupted = _program.finished = False
    previous = {number: signal.signal(number, interrupt) for number in set(_SIGNALS) - ignored}
    try:
        yield
    except Exception as error:  # A library may have turned it into an error of its own.
        if _program.interrupted and not isinstance(error.__cause__, KeyboardInterrupt):
            raise KeyboardInterrupt from error
        raise
    finally:
        # After the last step, not even a signal during Python's own exit may pass for a failure.
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_IGN if _program.finished and then_exits else earlier)
        _program.running = _program.interrupted = False


def check_not_interrupted() -> None:
    """Python drops an exception that is raised in a finaliser, as can happen during an import."""
    if _program.interrupted:
        raise KeyboardInterrupt


def pass_the_last_step() -> None:
    """From here on the program must succeed, or else a second try would do its work again."""
    check_not_interrupted()
    _program.finished = _program.running


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    check_not_interrupted()
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number), set(_SIGNALS)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _handled_by(handler: Any, numbers: set[signal.Signals]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
