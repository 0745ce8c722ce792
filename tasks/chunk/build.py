"""The task that builds quantized models. Each result is a model's bytes, or why there is none."""

import io
import logging
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import numpy as np

from calispan.tasks.backends import backend_for
from calispan.tasks.chunk.stopping import check_not_stopped
from calispan.tasks.chunk.workbench import Workbench
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.model import Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.statistic import Arrays

_quantizing = threading.Lock()


def build_chunk(
    model: Model, precision: Precision, bench: Workbench, rows: range, chunk: Sequence[Ranges]
) -> Arrays:
    part = {}
    for row, ranges in zip(rows, chunk, strict=True):
        try:
            with _quietly():
                content = backend_for(model.format).quantize(bench.loaded(model), ranges, precision)
            part[str(row)] = np.frombuffer(content, np.uint8)
        except MemoryError:
            raise
        except Exception as error:  # The quantizers raise all kinds, and others may succeed.
            reason = " ".join(str(error).split())
            part[str(row)] = np.array(f"the quantizer failed ({type(error).__name__}: {reason}).")
    return part


def built_models(parts: Iterable[Arrays]) -> list[bytes | CalispanError]:
    results = (values for part in parts for values in part.values())
    return [x.tobytes() if x.dtype == np.uint8 else CalispanError(x.item()) for x in results]


@contextmanager
def _quietly() -> Iterator[None]:
    """Both quantizers give advice, draw progress bars and set up logging, for the whole process."""
    with _quantizing, redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        check_not_stopped()
        handlers = logging.root.handlers[:]
        try:
            yield
        finally:
            logging.root.handlers[:] = handlers
