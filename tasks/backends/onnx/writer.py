"""The Writer for .onnx."""

from calispan.tasks.backends.onnx import calibration_cache
from calispan.tasks.backends.onnx.apply_edits import edit as edit
from calispan.tasks.backends.onnx.exporting import exported as exported
from calispan.tasks.backends.onnx.graph import read_graph
from calispan.tasks.backends.onnx.preparing import moved as moved
from calispan.tasks.backends.onnx.preparing import prepare as prepare
from calispan.tasks.backends.onnx.preparing import with_fixed_shapes as with_fixed_shapes
from calispan.tasks.backends.onnx.qdq import QUANTIZED
from calispan.tasks.backends.onnx.qdq import quantize as quantize
from calispan.tasks.backends.onnx.simplifying import RULES
from calispan.tasks.backends.onnx.simplifying import simplify as simplify
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.graph import Operator
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.targets.target import Target

NEEDS, HOLDS_THE_GIL = ("onnx_ir", "onnx"), False
SIMPLIFICATIONS = tuple(RULES)
EQUAL_FORMS: tuple[str, ...] = ()


def quantizes(operator: Operator, target: Target) -> bool:
    return operator.op_type in QUANTIZED or (not target.allows_float and counts_as_float(operator))


def counts_as_float(operator: Operator) -> bool:
    """In QDQ form, every tensor is a float on its way to the next operator that computes."""
    return operator.computes


def export_ranges(ranges: Ranges, files: ModelFiles | None, to: str, profile_data: bool) -> bytes:
    if not ranges.usable.all():
        calibration_cache.check_enough(ranges, read_graph(files) if files else None)
    return calibration_cache.encode(ranges)
