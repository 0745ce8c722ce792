"""Show a quantized model to its target's own compiler or runtime, or else to its rules."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from numpy.typing import NDArray

from calispan.tasks.checkers.verdict import BY_RULE, RUN, Fault, Verdict
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.targets.target import Target

_RUNTIMES = {"onnx": "ONNX Runtime", "tflite": "LiteRT with XNNPACK", "circle": "LiteRT"}
_PROGRAMS = {
    "ethos-u": ("vela", "ethosu"),
    "tflite-micro": ("micro", "tflite_micro"),
    "onert": ("onert", "onert"),
    "openvino": ("openvino", "openvino"),
    "qnn": ("qnn", "onnxruntime_qnn"),
}
"""Each one's module here, and the package that the extra of the target's name brings."""


def check(target: Target, files: ModelFiles, samples: Sequence[Sequence[NDArray[Any]]]) -> Verdict:
    """The model has been run in its format's own runtime already."""
    module, package = _PROGRAMS.get(target.name, ("", ""))
    if module and find_spec(package):
        found: Verdict = import_module(f"{__name__}.{module}").check(files, samples)
        return found
    if target.is_here:
        return Verdict(RUN, _RUNTIMES[target.format])
    rules = import_module(f"{__name__}.{'onnx' if target.format == 'onnx' else 'flat'}_rules")
    remedy = f"For its own check, run: pip install 'calispan[{target.name}]'" if module else ""
    return Verdict(BY_RULE, "", rules.faults(target, files), figures=remedy)


def suspects(target: Target, files: ModelFiles) -> list[Fault]:
    """Where a runtime's outputs are too far off, the operators to blame, if it can tell."""
    module = import_module(f"{__name__}.{_PROGRAMS[target.name][0]}")
    return list(module.suspects(files)) if hasattr(module, "suspects") else []
