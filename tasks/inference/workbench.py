"""Workbench: a job's models, and the tools that its tasks build from them and use again.

It is a node of the job's graph. So Dask sends it to each worker once, and drops it, with every
session that it holds, when the job ends in any way.
"""

import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from calispan.tasks.backends import with_content
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model

Tool = TypeVar("Tool")
_residents: dict[str, "Workbench"] | None = None


class Once:
    """The first thread to ask does the work, and the others wait for its result."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[threading.Lock, list[Any]]] = {}

    def __call__(self, *key: Hashable, work: Callable[[], Tool]) -> Tool:
        lock, found = self._known.setdefault(key, (threading.Lock(), []))
        with lock:
            if not found:
                found.append(work())
        result: Tool = found[0]
        return result


class Workbench:
    def __init__(self, contents: Mapping[str, bytes], token: str = "") -> None:
        """`contents` has models by their file's digest. Any other is read from its file."""
        self._contents, self._token = contents, token or uuid.uuid4().hex
        self._at_hand, self._reading = dict(contents), threading.Lock()
        self._idle: dict[Hashable, list[Any]] = {}
        self.once = Once()
        """For what all threads can share."""

    def loaded(self, model: Model) -> ModelFiles:
        digest = model.file_digest
        with self._reading:
            if digest not in self._at_hand:
                self._at_hand[digest] = with_content(model).content
        return ModelFiles(model, self._at_hand[digest])

    @contextmanager
    def borrowed(
        self, name: Hashable, build: Callable[[], Tool], fresh: bool = False
    ) -> Iterator[Tool]:
        """A tool that no other thread is using. After a failure, it is not used again.

        With `fresh`, it has never been used, as a stream's session must not have been.
        """
        idle = [] if fresh else self._idle.setdefault(name, [])
        try:
            tool = idle.pop()
        except IndexError:
            tool = None
        tool = build() if tool is None else tool
        yield tool
        idle.append(tool)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._contents, self._token)


def keep_workbenches() -> None:
    """For a process that does one job at a time, and gets the workbench with every task."""
    global _residents
    _residents = {}


def _arrive(contents: Mapping[str, bytes], token: str) -> Workbench:
    if _residents is None:
        return Workbench(contents, token)
    if token not in _residents:
        _residents.clear()
    return _residents.setdefault(token, Workbench(contents, token))
