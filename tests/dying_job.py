"""Run calispan, and kill it just before the Nth call of a function: WHERE N SIGNAL ARGUMENTS..."""

import os
import pkgutil
import signal
import sys

from calispan.pipeline.cli import main
from calispan.tasks.support.memory import collect_less_often

collect_less_often()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts ignoring it.
where, count, signal_name, *arguments = sys.argv[1:]
owner_name, _, name = where.rpartition(".")
owner = pkgutil.resolve_name(owner_name)
original, calls = getattr(owner, name), []


def counted(*positional, **keywords):
    calls.append(None)
    if len(calls) == int(count):
        os.kill(os.getpid(), getattr(signal, signal_name))
    return original(*positional, **keywords)


setattr(owner, name, counted)
sys.argv[1:] = arguments
main()
