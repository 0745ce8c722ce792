"""The Backend for .onnx.

Recording needs no onnx-ir, and importing it would add 0.3 s to its start-up. So `describe` and
`session` read the protobuf itself, and the rest is imported late.
"""

from collections.abc import Collection

import onnx

from calispan.tasks.backends.onnx.defaults import with_defaults as with_defaults
from calispan.tasks.backends.onnx.defaults import without_defaults as without_defaults
from calispan.tasks.backends.onnx.describe import describe as describe
from calispan.tasks.backends.onnx.session import OnnxSession
from calispan.tasks.backends.protocol import Built, FloatView, Probes, Session
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import UINT8_IS_FOR_CIRCLE, Recipe
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.model import Loaded, Model
from calispan.tasks.support.errors import CalispanError, require

MAY_ABORT = INTEGER_ENDS = BUILDS_IN_PYTHON = False
WHY_PASSED_OVER = "it only picks among float values, or has no integer kernel in this form"


def read_graph(loaded: Loaded) -> Graph:
    require("onnx_ir", "onnx")
    from calispan.tasks.backends.onnx import graph

    return graph.read_graph(loaded)


def open_session(loaded: Loaded, probes: Probes) -> Session:
    return OnnxSession(loaded, probes)


def float_view(loaded: Loaded, float_inputs: Collection[int], names: Collection[str]) -> FloatView:
    """In QDQ form, a tensor's quantized values are the output of the pair that follows it."""
    operators = read_graph(loaded).operators if names else ()
    quantized, dequantized = (
        {op.inputs[0]: op.outputs[0] for op in operators if op.op_type == op_type}
        for op_type in ("QuantizeLinear", "DequantizeLinear")
    )
    columns = {tensor.name: column for column, tensor in enumerate(loaded.model.tensors)}
    places = {name: dequantized.get(quantized.get(name, ""), name) for name in names}
    return FloatView(loaded, {name: columns[at] for name, at in places.items() if at in columns})


def export_ranges(ranges: Ranges, loaded: Loaded | None, to: str, profile_data: bool) -> bytes:
    from calispan.tasks.backends.onnx import calibration_cache

    if not ranges.usable.all():
        calibration_cache.check_enough(ranges, read_graph(loaded) if loaded else None)
    return calibration_cache.encode(ranges)


def check_quantizable(model: Model, dtype: str) -> None:
    require("onnx_ir", "onnx")
    if dtype == "uint8":
        raise CalispanError(f"{model.label}: {UINT8_IS_FOR_CIRCLE}")
    size = sum(path.stat().st_size for path in (model.path, *model.weight_files))
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise CalispanError(
            f"{model.label}: larger than the 2 GB that quantize takes. "
            "Hand its ranges over with `calispan ranges --to onnxruntime`."
        )


def weight_bits(dtype: str) -> tuple[int, ...]:
    """Without VNNI, an x86 kernel adds two products in 16 bits, which 8-bit weights overflow."""
    return (7, 8) if dtype == "int8" else (8, 7)


def prepare(loaded: Loaded, dtype: str) -> bytes:
    from calispan.tasks.backends.onnx import preparing

    return preparing.prepare(loaded, dtype)


def edit(prepared: Loaded, edits: Edits) -> bytes:
    from calispan.tasks.backends.onnx import apply_edits

    return apply_edits.edit(prepared, edits)


def quantizes(operator: Operator) -> bool:
    from calispan.tasks.backends.onnx import qdq

    return operator.op_type in qdq.QUANTIZED


def counts_as_float(operator: Operator) -> bool:
    """In QDQ form, every tensor is a float on its way to the next operator that computes."""
    return operator.computes


def deployment_caveat(quantized: Loaded) -> str:
    return ""


def quantize(prepared: Loaded, edits: Edits, recipe: Recipe) -> Built:
    from calispan.tasks.backends.onnx import qdq

    return qdq.quantize(prepared, edits, recipe)
