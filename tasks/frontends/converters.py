"""The library that turns a PyTorch module into each format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from calispan.tasks.models.files import MOST_BYTES
from calispan.tasks.support.errors import require

_OPSET = 20  # The first that has Gelu as one operator.


def convert(
    module: Any,
    example: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    free_axes: Sequence[Mapping[int, str]],
    path: Path,
) -> None:
    """Only ONNX takes the names and the free axes."""
    if path.suffix == ".circle":
        require("tico", "torch-circle").convert(module, example, strict=False).save(str(path))
    elif path.suffix == ".tflite":
        require("litert_torch", "torch-tflite").convert(module, example).export(str(path))
    else:
        shapes = (tuple(x or None for x in free_axes),) if any(free_axes) else None
        to_onnx(
            module, example, path, input_names=inputs, output_names=outputs, dynamic_shapes=shapes
        )


def to_onnx(module: Any, example: tuple[Any, ...], path: Path, **options: Any) -> None:
    require("onnxscript", "torch")
    program = torch.onnx.export(
        module, example, dynamo=True, opset_version=_OPSET, verbose=False, **options
    )
    model = program.model
    # The exporter notes stack traces, which hold this machine's paths and the user's source.
    for graph in (*model.graphs(), *model.functions.values()):
        values = (*graph.inputs, *getattr(graph, "initializers", {}).values())
        for each in (graph, *graph, *values, *(x for node in graph for x in node.outputs)):
            each.metadata_props.clear()
            each.doc_string = None
    size = sum(x.const_value.nbytes for x in model.graph.initializers.values())
    program.save(path, external_data=size > MOST_BYTES // 2)
