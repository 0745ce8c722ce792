"""Time each kernel of a model, with ONNX Runtime's own profiler."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.backends.onnx.engine import runtime_errors, start_session
from calispan.tasks.backends.onnx.protos import parse, runnable
from calispan.tasks.backends.protocol import Timed
from calispan.tasks.models.files import ModelFiles

_RUNS, _KERNEL = 3, "_kernel_time"


def operator_times(files: ModelFiles, inputs: Sequence[NDArray[Any]]) -> list[Timed]:
    """A fused kernel has the name of the main node in it."""
    model, quickest = files.model, dict[tuple[str, str], float]()
    proto = runnable(parse(files.content, model.label))
    for node in proto.graph.node:
        node.name = next(filter(None, node.output), "")
    feed = dict(zip((spec.name for spec in model.inputs), inputs, strict=True))
    with tempfile.TemporaryDirectory() as folder, runtime_errors():
        session = start_session(proto, model.path.parent, profile=Path(folder, "profile"))
        for _ in range(_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    for event in (each for each in events if each["name"].endswith(_KERNEL)):
        key = event["name"].removesuffix(_KERNEL), event["args"]["op_name"]
        quickest[key] = min(quickest.get(key, float("inf")), event["dur"] / 1e6)
    return [Timed(*key, seconds) for key, seconds in quickest.items()]
