"""Ways to run a model, one package each, behind one Model value."""

import hashlib
from collections.abc import Collection
from os import PathLike
from pathlib import Path

from calispan.tasks.core.errors import CalispanError, file_errors, require
from calispan.tasks.core.model import FloatView, Model, Session, Wiring

ModelLike = Model | str | PathLike[str]
MODEL_SUFFIXES = (".tflite", ".circle", ".onnx")


def load_model(model: ModelLike) -> Model:
    """Describe a .tflite, .circle or .onnx file."""
    if isinstance(model, Model):
        return model
    path = Path(model)
    with file_errors(path):
        content = path.read_bytes()
    if path.suffix.lower() == ".onnx":
        require("onnxruntime", "onnx")
        require("onnx", "onnx")
        from calispan.tasks.backends.onnx.describe import describe
    else:
        from calispan.tasks.backends.litert.describe import describe
    return describe(path, content)


def read_content(model: Model) -> bytes:
    """The bytes of the very file that `model` describes."""
    with file_errors(model.label):
        content = model.path.read_bytes()
    if hashlib.sha256(content).hexdigest() != model.file_digest:
        raise CalispanError(f"{model.label}: changed after it was loaded. Start the job again.")
    return content


def open_session(
    model: Model, content: bytes, exposed: Collection[int] = (), reduce: bool = True
) -> Session:
    """A session that keeps the `exposed` columns whole, and may reduce all in the graph."""
    try:
        if model.format == "onnx":
            require("onnxruntime", "onnx")
            from calispan.tasks.backends.onnx.session import OnnxSession

            return OnnxSession(model, content, exposed, reduce)
        from calispan.tasks.backends.litert.session import LiteRtSession

        return LiteRtSession(model, content, exposed, reduce)
    except (RuntimeError, ValueError) as error:
        raise CalispanError(
            f"{model.label}: the runtime cannot load it: {' '.join(str(error).split())} "
            "Export the model again with built-in operators only."
        ) from error


def read_wiring(model: Model) -> Wiring:
    if model.format == "onnx":
        from calispan.tasks.backends.onnx.describe import wiring
    else:
        from calispan.tasks.backends.litert.describe import wiring
    return wiring(read_content(model), model.label)


def float_view(model: Model, float_inputs: Collection[int], names: Collection[str]) -> FloatView:
    """Have these inputs take floats, and the outputs and the named tensors give them."""
    if model.format == "onnx":
        from calispan.tasks.backends.onnx import dequantized as onnx

        return onnx.float_view(model, read_content(model), names)
    from calispan.tasks.backends.litert import dequantized as litert

    return litert.float_view(model, read_content(model), float_inputs, names)
