"""OpenVINO: run the model on this machine's processor."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.checkers import programs
from calispan.tasks.checkers.apart import call_apart
from calispan.tasks.checkers.onnx_rules import named_in, on_disk
from calispan.tasks.checkers.verdict import RUN, Verdict
from calispan.tasks.models.files import ModelFiles


def check(files: ModelFiles, samples: Sequence[Sequence[NDArray[Any]]]) -> Verdict:
    with on_disk(files) as path:
        (ran,) = call_apart(programs.openvino, [(str(path), samples)])
    if ran.result is None:
        return Verdict(RUN, "OpenVINO", named_in(ran, files))
    return Verdict(RUN, "OpenVINO", outputs=ran.result)
