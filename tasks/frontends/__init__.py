"""From what people have to a model file: PyTorch modules and programs, and Hugging Face models.

Each is exported once, and checked against PyTorch. Jobs and their workers see only the file.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from calispan.tasks.backends import FORMATS, read_model_file
from calispan.tasks.frontends import exports
from calispan.tasks.frontends.hub import HUB, hub_folder
from calispan.tasks.frontends.hugging_face import from_folder
from calispan.tasks.models.model import Model
from calispan.tasks.storage.paths import as_path, is_path, is_remote
from calispan.tasks.support.errors import CalispanError, one_of, require
from calispan.tasks.support.python_terms import public

ModelLike = Model | str | PathLike[str] | Any
"""Any stands for the classes of PyTorch and ONNX, which need not be installed."""


@public
def load_model(
    model: ModelLike,
    *,
    signature: str | None = None,
    state: str | None = None,
    feed_back: Mapping[str, str] | None = None,
    export_to: str = "onnx",
) -> Model:
    """Describe a model without keeping its weights.

    Args:
        model: A .tflite, .circle, .onnx or .pt2 file; "hf:NAME" or a saved Hugging Face model's
            folder; an onnx.ModelProto or a torch ExportedProgram. A Model is returned as it is.
        signature: The entry point that data will feed, if not the model's first subgraph.
        state: For a model that keeps state between calls: "stream" or "reset".
        feed_back: By an output's name, the input that gets it with the next sample.
        export_to: The format that a PyTorch model becomes: "onnx", "circle" or "tflite".
    """
    one_of("export_to", export_to, FORMATS)
    found = model if isinstance(model, Model) else _described(model, export_to)
    return found.entered_by(signature).feeding_back(feed_back).with_state(state)


def is_module(model: object) -> bool:
    """Whether it is a torch.nn.Module, which only data can tell the inputs of."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def format_for(path: object) -> str:
    """What a PyTorch model is exported to, if that file is to be made from it."""
    named = path.path if isinstance(path, Model) else path
    suffix = as_path(named).suffix.lower().lstrip(".") if is_path(named) else ""
    return suffix if suffix in FORMATS else "onnx"


def _described(model: Any, to: str) -> Model:
    if isinstance(model, str) and model.startswith(HUB):
        return replace(from_folder(hub_folder(model, weights=True), model, to), origin=model)
    if not is_path(model):
        return _from_object(model, to)
    path = as_path(model)
    if not is_remote(path) and path.is_dir():
        return replace(from_folder(path.absolute(), str(path), to), origin=str(path.absolute()))
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".safetensors"):
        raise CalispanError(
            f"{path}: holds PyTorch weights, but no graph. Save the model with "
            "torch.export.save as a .pt2 file, or give the module itself in Python."
        )
    if path.suffix.lower() != ".pt2":
        return read_model_file(path)
    require("torch", "torch")
    from calispan.tasks.frontends import programs

    return replace(programs.from_file(path, to), origin=str(path.absolute()))


def _from_object(model: Any, to: str) -> Model:
    kind = type(model).__name__
    if kind == "ModelProto":
        return exports.for_this_process("the ModelProto", "onnx", exports.proto_writer(model))
    if kind == "ExportedProgram":
        from calispan.tasks.frontends import programs

        return programs.from_program(model, to)
    if is_module(model):
        raise CalispanError(
            f"The {kind} can only be exported with data. Give both to quantize or record. "
            "save_float= keeps the exported model, for the functions that take no data."
        )
    raise CalispanError(
        f"A {kind} is no model. Give a file, a folder, 'hf:NAME', a torch.nn.Module, an "
        "ExportedProgram or an onnx.ModelProto."
    )
