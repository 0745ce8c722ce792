"""The errors and warnings that users see."""

import errno
import importlib
import logging
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from calispan.tasks.support.python_terms import in_callers_terms

log = logging.getLogger("calispan")
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")
# A key can hold a slash, and pathlib turns the two after the scheme into one.
_USER = re.compile(
    r"(?<![\w+.-])((?!(?:file|abfss?|wasbs?):)[A-Za-z][\w+.-]+:)(?://[^/\s]*|//?[^/\s:]+:\S*)@"
)
_QUERY = re.compile(r"(?<![\w+.-])((?!file:)[A-Za-z][\w+.-]+:/[^\s?]*)\?[^\s\"']+")
_BUCKET_REMEDY = "Check the URL, the endpoint and the credentials."


class CalispanError(Exception):
    """Bad input or a failed job. The message names the file, the cause and the remedy."""

    row = 0
    """If a job's chunk raised it, that chunk's first row."""

    advice = ""
    """What follows the message. Lists of skipped samples leave it out."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))

    def __str__(self) -> str:
        return f"{self.args[0]}{self.advice}"

    def reword(self) -> None:
        self.args, self.advice = (in_callers_terms(self.args[0]),), in_callers_terms(self.advice)


class CheckFailedError(CalispanError):
    """The job ran, but the data or the model did not pass."""


class BadSampleError(CalispanError):
    """One sample cannot be read or used, though others may."""

    advice = " --skip-bad N lets up to N such samples pass."


class ResourceError(CalispanError):
    """A disk, a network or a worker failed, so the same job may succeed on another try."""


class InterruptedJobError(ResourceError):
    """Part of a job's work was taken from it, and doing that again may be all that it needs."""


class CalispanWarning(UserWarning):
    """Something in the model or the data that makes a result less than it seems."""


def warn(message: str) -> None:
    warnings.warn(in_callers_terms(message), CalispanWarning, stacklevel=3)


def without_secrets(text: str) -> str:
    """With the user part and the query of every URL left out."""
    return _QUERY.sub(r"\1?...", _USER.sub(r"\1//...@", text)) if ":/" in text else text


def refuse_secrets(address: str) -> None:
    if without_secrets(address) != address:
        raise CalispanError(
            f"{address}: has a password, a token or a query in it, which would be printed and "
            "stored. Give credentials through the environment instead."
        )


@contextmanager
def file_errors(path: object, action: str = "read") -> Iterator[None]:
    """Turn the operating system's errors into ones that name the user's file."""
    try:
        yield
    except OSError as error:
        code = error.errno or (errno.ENOENT if isinstance(error, FileNotFoundError) else 0)
        reason = os.strerror(code) if code else one_line(error).rstrip(".")
        remedy = (
            "Check the path and its permissions."
            if action == "read"
            else "Check the folder's permissions and free space."
        )
        remedy = _BUCKET_REMEDY if "://" in str(path) else remedy
        raise ResourceError(f"{path}: cannot {action} it: {reason}. {remedy}") from error
    except Exception as error:
        if not type(error).__module__.startswith(_NETWORK_LIBRARIES):
            raise
        reason = one_line(error).rstrip(".")
        raise ResourceError(f"{path}: cannot {action} it: {reason}. {_BUCKET_REMEDY}") from error


def at_least(minimum: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < minimum:
            raise CalispanError(f"{name} must be at least {minimum}, not {value}.")


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise CalispanError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CalispanError(
            f"This needs {module} ({error}). Install it with: pip install 'calispan[{extra}]'"
        ) from error


def listing(items: Iterable[object], most: int = 5) -> str:
    """Name the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def one_line(error: BaseException) -> str:
    """A library's message. LiteRT repeats its own once for every kernel that it tried."""
    return re.sub(r"(.{20,}?)\1+", r"\1", " ".join(str(error).split())[:2000])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
