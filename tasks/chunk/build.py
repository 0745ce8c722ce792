"""The task that builds one quantized model."""

import io
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

from calispan.tasks.backends import backend_for, load_model, with_content
from calispan.tasks.core.errors import CalispanError
from calispan.tasks.core.model import Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges


def build_quantized(
    model: Model, ranges: Ranges, precision: Precision, path: Path
) -> Model | CalispanError:
    """A failure is returned, since other candidates may still succeed."""
    try:
        # Both quantizers give advice and draw progress bars, once for every candidate.
        with redirect_stderr(io.StringIO()):
            path.write_bytes(
                backend_for(model.format).quantize(with_content(model), ranges, precision)
            )
        return replace(load_model(path), label="the quantized model")
    except Exception as error:  # The quantizers raise all kinds.
        reason = " ".join(str(error).split())
        return CalispanError(f"the quantizer failed ({type(error).__name__}: {reason}).")
