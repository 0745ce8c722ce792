"""Drivers for the real quantizers, one module each. calispan has no quantizer of its own."""

from pathlib import Path
from typing import Protocol

from calispan.tasks.core.errors import CalispanError, require
from calispan.tasks.core.model import Model
from calispan.tasks.core.precision import Precision
from calispan.tasks.core.ranges import Ranges


class Quantizer(Protocol):
    def weight_bits(self, dtype: str) -> tuple[int, ...]:
        """The widths that it can give weights, with the default first."""

    def prepare(self, model: Model, dtype: str) -> bytes:
        """The same float model, in a form that the quantizer gets right."""

    def quantize(self, model: Model, ranges: Ranges, precision: Precision, path: Path) -> None:
        """Quantize a prepared model."""


def quantizer_for(model: Model) -> Quantizer:
    if model.format == "circle":
        raise CalispanError(
            f"{model.label}: a .circle model is quantized by ONE. Run `calispan record`, then "
            "`calispan ranges --to model`, and give the result to ONE's circle-quantizer."
        )
    if model.format == "onnx":
        from calispan.tasks.backends.onnx import quantizer as onnx_runtime

        return onnx_runtime
    require("ai_edge_quantizer", "quantize")
    from calispan.tasks.backends.litert import quantizer as ai_edge

    return ai_edge
