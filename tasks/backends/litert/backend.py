"""The Backend for .tflite and .circle. Whatever recording does not need is imported late."""

from collections.abc import Sequence

from calispan.tasks.backends.litert import calibration_results
from calispan.tasks.backends.litert.dequantized import float_view as float_view
from calispan.tasks.backends.litert.describe import describe as describe
from calispan.tasks.backends.litert.graph import read_graph as read_graph
from calispan.tasks.backends.litert.preparing import edit as edit
from calispan.tasks.backends.litert.preparing import prepare as prepare
from calispan.tasks.backends.protocol import Built, Probes, Session
from calispan.tasks.core.ranges import Ranges, check_usable
from calispan.tasks.core.recipe import UINT8_IS_FOR_CIRCLE, Recipe
from calispan.tasks.graph import Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.model import Loaded, Model
from calispan.tasks.support.errors import CalispanError, require

MAY_ABORT = INTEGER_ENDS = BUILDS_IN_PYTHON = True
WHY_PASSED_OVER = "the quantizer has no such integer form of it"


def without_defaults(content: bytes, names: Sequence[str]) -> bytes:
    return content  # No input has one.


def with_defaults(content: bytes, original: Model) -> bytes:
    return content


def open_session(loaded: Loaded, probes: Probes) -> Session:
    from calispan.tasks.backends.litert.session import LiteRtSession

    return LiteRtSession(loaded, probes)


def export_ranges(ranges: Ranges, loaded: Loaded | None, to: str, profile_data: bool) -> bytes:
    if to == "model" and loaded:
        from calispan.tasks.backends.litert.embedded import embed, with_profile_tables

        check_usable(ranges, True, "ONE's quantizer")
        content = embed(ranges, loaded.content, loaded.model.label)
        return with_profile_tables(content, loaded.model.label) if profile_data else content
    check_usable(ranges, True, to)
    return calibration_results.encode(ranges)


def check_quantizable(model: Model, dtype: str) -> None:
    if dtype == "uint8" and model.format != "circle":
        raise CalispanError(f"{model.label}: {UINT8_IS_FOR_CIRCLE}")
    require("ai_edge_quantizer", "quantize")


def weight_bits(dtype: str) -> tuple[int, ...]:
    return (8,)


def quantizes(operator: Operator) -> bool:
    return True  # ai-edge-quantizer passes over those that it does not know.


def counts_as_float(operator: Operator) -> bool:
    return True


def deployment_caveat(quantized: Loaded) -> str:
    from calispan.tasks.backends.litert import onert

    return onert.caveat(quantized) if quantized.model.format == "circle" else ""


def quantize(prepared: Loaded, edits: Edits, recipe: Recipe) -> Built:
    require("ai_edge_quantizer", "quantize")
    from calispan.tasks.backends.litert import quantizer

    return quantizer.quantize(prepared, edits, recipe)
