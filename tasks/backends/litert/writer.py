"""The Writer for .tflite and .circle. Only quantizing needs ai-edge-quantizer."""

from collections.abc import Sequence
from pathlib import Path

from calispan.tasks.backends.litert import calibration_results, equal_forms
from calispan.tasks.backends.litert.embedded import embed, with_profile_tables
from calispan.tasks.backends.litert.preparing import edit as edit
from calispan.tasks.backends.litert.preparing import prepare as prepare
from calispan.tasks.backends.litert.simplifying import RULES
from calispan.tasks.backends.litert.simplifying import simplify as simplify
from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.core.ranges import Ranges, check_usable
from calispan.tasks.graph import Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.files import ModelFiles, Pieces
from calispan.tasks.models.model import Model
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.targets.target import Target

NEEDS, HOLDS_THE_GIL = ("ai_edge_quantizer", "quantize"), True
SIMPLIFICATIONS, EQUAL_FORMS = tuple(RULES), tuple(equal_forms.FORMS)


def moved(files: ModelFiles, scratch: Path) -> bytes | None:
    return None


def quantizes(operator: Operator, target: Target) -> bool:
    return True  # ai-edge-quantizer passes over those that it does not know.


def counts_as_float(operator: Operator) -> bool:
    return True


def quantize(prepared: ModelFiles, edits: Edits, recipe: Recipe) -> tuple[bytes, Outcome]:
    from calispan.tasks.backends.litert import quantizer

    return quantizer.quantize(prepared, edits, recipe)


def with_fixed_shapes(prepared: ModelFiles, shapes: Sequence[tuple[int, ...]]) -> bytes:
    """A toolchain reads each dynamic axis with the length that the file stores for it."""
    if [spec.unit_shape for spec in prepared.model.inputs] != list(shapes):
        raise ValueError("the data does not have the shapes that its file stores")
    return prepared.content


def exported(files: ModelFiles, original: Model, weights_name: str) -> list[Pieces]:
    return [[files.content]]


def export_ranges(ranges: Ranges, files: ModelFiles | None, to: str, profile_data: bool) -> bytes:
    if to == "model" and files:
        check_usable(ranges, True, "ONE's quantizer")
        content = embed(ranges, files.content, files.model.label)
        return with_profile_tables(content, files.model.label) if profile_data else content
    check_usable(ranges, True, to)
    return calibration_results.encode(ranges)
