"""Quantize .tflite models with ai-edge-quantizer."""

import re
from typing import Any

from ai_edge_quantizer import quantizer, recipe

from calispan.tasks.backends.litert.calibration_results import quantization_values
from calispan.tasks.backends.litert.greeting import without_greeting
from calispan.tasks.core.model import Loaded
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges


def configured(content: bytes, precision: Precision) -> Any:
    settings = recipe.static_wi8_ai16() if precision.dtype == "int16" else recipe.static_wi8_ai8()
    tool = quantizer.Quantizer(bytearray(content), settings)
    # An operator's scope is its outputs' names, each ended by ";".
    for name in sorted(precision.in_float):
        scope = f"(^|;){re.escape(name)};"
        tool.update_quantization_recipe(scope, "*", algorithm_key="no_quantize")
    return tool


def quantize(prepared: Loaded, ranges: Ranges, precision: Precision) -> bytes:
    with without_greeting():
        result = configured(prepared.content, precision).quantize(
            quantization_values(ranges), enable_progress_report=False
        )
    return bytes(result.quantized_model)
