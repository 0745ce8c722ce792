"""Model formats, one folder each, behind the Backend protocol."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike

from calispan.tasks.backends.protocol import Backend, Probes, Session
from calispan.tasks.graph import Graph
from calispan.tasks.models.model import Loaded, Model
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.errors import CalispanError, file_errors, one_line, require

ModelLike = Model | str | PathLike[str]

FORMATS = {
    "tflite": ("model", "ai-edge-quantizer"),
    "circle": ("model",),
    "onnx": ("onnxruntime",),
}
"""Each format, by its suffix, with the targets that its ranges can be exported to."""
_MOST_BYTES = 2**31 - 2**24  # Of a flatbuffer or a protobuf, less room for what we add.


def backend_for(suffix: str) -> Backend:
    if suffix == "onnx":
        require("onnxruntime", "onnx")
        require("onnx", "onnx")
        from calispan.tasks.backends.onnx import backend as onnx

        return onnx
    from calispan.tasks.backends.litert import backend as litert

    return litert  # Its files say what they are, so any name will do.


def load_model(
    model: ModelLike, *, signature: str | None = None, state: str | None = None
) -> Model:
    """Describe a model without keeping its weights.

    Args:
        model: A .tflite, .circle or .onnx file. A Model is returned as it is.
        signature: The entry point that data will feed, if not the model's first subgraph.
        state: For a model that keeps state between calls: "stream" or "reset".
    """
    if not isinstance(model, Model):
        path = as_path(model)
        with file_errors(path):
            if path.stat().st_size > _MOST_BYTES:
                raise CalispanError(
                    f"{path}: larger than the 2 GB that a model's own file can have. Export it "
                    "with its weights in a file of their own."
                )
            content = path.read_bytes()
        with _damage_named(str(path)):
            model = backend_for(path.suffix.lower().lstrip(".")).describe(path, content)
    return model.entered_by(signature).with_state(state)


def overriding(model: Model, fed: Collection[str]) -> Model:
    """With those of its optional inputs that are `fed` as inputs like any other."""
    names = tuple(spec.name for spec in model.optional_inputs if spec.name in fed)
    if not names or model.overridden:
        return model
    content = backend_for(model.format).without_defaults(with_content(model).content, names)
    return replace(derived(model, content).model, digest=model.digest, overridden=names)


def with_content(model: Model) -> Loaded:
    """With the bytes of the very file that `model` describes."""
    with file_errors(model.label):
        content = model.path.read_bytes()
    if model.overridden:
        content = backend_for(model.format).without_defaults(content, model.overridden)
    if hashlib.sha256(content).hexdigest() != model.file_digest:
        raise CalispanError(f"{model.label}: changed after it was loaded. Start the job again.")
    return Loaded(model, content)


def stored_size(model: Model) -> int:
    """In bytes, with its weight files."""
    return sum(path.stat().st_size for path in (model.path, *model.weight_files))


def derived(model: Model, content: bytes, label: str = "") -> Loaded:
    """A changed copy of `model`, which exists only in memory."""
    described = backend_for(model.format).describe(model.path, content)
    return Loaded(
        replace(described, label=label or model.label, state=model.state).entered_by(
            model.signature
        ),
        content,
    )


def prepare(model: Model, dtype: str) -> Loaded:
    """The same float model, in a form that can be quantized to `dtype`."""
    try:
        with _damage_named(model.label):
            return derived(model, backend_for(model.format).prepare(with_content(model), dtype))
    except RuntimeError as error:
        raise CalispanError(
            f"{model.label}: cannot be made ready for {dtype}: {error} "
            "Export it with a later operator set."
        ) from error


def read_graph(loaded: Loaded) -> Graph:
    with _damage_named(loaded.model.label):
        return backend_for(loaded.model.format).read_graph(loaded)


def open_session(loaded: Loaded, probes: Probes) -> Session:
    try:
        with _damage_named(loaded.model.label, ()):
            return backend_for(loaded.model.format).open_session(loaded, probes)
    except (RuntimeError, ValueError) as error:
        reason = one_line(error)
        unknown = "custom op" in reason or "not a registered" in reason
        advice = " Export the model again with built-in operators only." if unknown else ""
        raise CalispanError(
            f"{loaded.model.label}: the runtime cannot load it: {reason}{advice}"
        ) from error


@contextmanager
def _damage_named(label: str, more: tuple[type[Exception], ...] = (ValueError,)) -> Iterator[None]:
    """A changed byte can leave a file that parses, but whose operators make no sense."""
    kinds: tuple[type[Exception], ...] = (
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        *more,
    )
    try:
        yield
    except kinds as error:
        raise CalispanError(
            f"{label}: a damaged model, or one in a form that calispan does not know "
            f"({type(error).__name__}: {one_line(error)}). Copy or export it again."
        ) from error
