"""Run calispan, and kill it just before the Nth call of a function."""

import os
import pkgutil
import signal
import sys

# Each job is forked from a process that has made these imports.
import calispan.pipeline.jobs.quantize
import calispan.pipeline.jobs.record
import calispan.tasks.backends.litert.runtime
import calispan.tasks.backends.litert.writer
import calispan.tasks.backends.onnx.writer
import calispan.tasks.formats.zarr_store
import calispan.tasks.statistics.histograms  # noqa: F401
from calispan.pipeline.cli import main
from calispan.tasks.support.memory import collect_less_often

collect_less_often()


def run(where, count, signal_name, arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull if stream == 1 else log, os.O_WRONLY), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts ignoring it.
    owner_name, _, name = where.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original, calls = getattr(owner, name), []

    def counted(*positional, **keywords):
        calls.append(None)
        if len(calls) == count:
            os.kill(os.getpid(), getattr(signal, signal_name))
        return original(*positional, **keywords)

    setattr(owner, name, counted)
    sys.argv = ["calispan", *map(str, arguments)]
    main()
