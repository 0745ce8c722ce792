"""How the programs talk: notes, warnings and errors on stderr, results on stdout."""

import atexit
import gc
import io
import json
import logging
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from calispan.tasks.support.errors import (
    CalispanError,
    CalispanWarning,
    CheckFailedError,
    log,
    printable,
    without_secrets,
)
from calispan.tasks.support.interrupts import interruptible
from calispan.tasks.support.memory import collect_less_often
from calispan.tasks.support.python_terms import on_the_command_line

_INTERRUPTED = 130
_json = SimpleNamespace(wanted=False, printed=False)


def run_program(command: click.Command, name: str, usage_exit: int = 2) -> None:
    atexit.register(gc.freeze)  # Collecting garbage on the way out can take 0.4 s.
    own_process = _is_the_process(name)
    if own_process:
        collect_less_often()
    handler = _Notes()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    _json.wanted, _json.printed = "--json" in sys.argv[1:], False
    try:
        with interruptible(own_process), warnings.catch_warnings(), on_the_command_line():
            warnings.simplefilter("always", CalispanWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            command.main(prog_name=name, standalone_mode=False)
    except click.ClickException as error:
        error.show(shown := io.StringIO())
        click.echo(without_secrets(shown.getvalue()), err=True, nl=False)
        _exit(usage_exit, error.format_message())
    except CalispanError as error:
        _fail("error: ", str(error), error, 1)
    except OSError as error:
        _fail("error: ", f"{error}. Check the storage, and run the command again.", error, 1)
    except MemoryError as error:
        _fail("error: ", "out of memory. Use fewer --workers, or fewer samples per job.", error, 1)
    except click.Abort as error:
        _fail("", "Interrupted.", error.__cause__, _INTERRUPTED)
    except KeyboardInterrupt as error:
        _fail("", "Interrupted.", error, _INTERRUPTED)
    finally:
        log.removeHandler(handler)


def _is_the_process(name: str) -> bool:
    """As opposed to a call from some other program, which needs its signal handlers back."""
    started_as = Path(getattr(sys.modules["__main__"], "__file__", ""))
    return name in (started_as.stem, started_as.parent.name)


def _fail(prefix: str, message: str, error: BaseException | None, status: int) -> None:
    for line in (prefix + message, *getattr(error, "__notes__", ())):
        _say(line)
    _exit(status, message, "failed" if isinstance(error, CheckFailedError) else "error")


def _exit(status: int, message: str, verdict: str = "error") -> None:
    if _json.wanted and not _json.printed:
        print_json({"error": without_secrets(message)}, verdict)
    sys.exit(status)


def expect_json(_context: object, _option: object, wanted: bool) -> bool:
    """For --json, which a job file can give too. From then on, any ending prints an object."""
    _json.wanted |= wanted
    return wanted


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


def _say(line: str) -> None:
    click.echo(printable(without_secrets(line)), err=True)


def print_line(line: str) -> None:
    click.echo(printable(line))


def print_table(rows: Sequence[Mapping[str, Any]], digits: int = 6) -> None:
    from calispan.tasks.support.text_table import text_table

    click.echo(text_table(rows, digits))


def print_top(rows: Sequence[Mapping[str, Any]], top: int, digits: int = 6) -> None:
    print_table(rows[:top], digits)
    if rows[top:]:
        click.echo(f"and {len(rows) - top:,} more, which --top or --json shows")


def print_json(fields: Mapping[str, Any], status: str = "ok") -> None:
    """`status` is "ok", "failed" for a check that ran, or "error" for a job that could not.

    JSON has no infinity, so one is written as the text "inf" or "-inf".
    """
    _json.printed, document = True, {"status": status, **fields}
    spelled = {"Infinity": "inf", "-Infinity": "-inf"}
    click.echo(json.dumps(json.loads(json.dumps(document), parse_constant=spelled.get), indent=2))
