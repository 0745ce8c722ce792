"""Model formats, one folder each, with a reader, a runtime and a writer."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from calispan.tasks.backends.protocol import Packer, Probes, Reader, Runtime, Session, Writer
from calispan.tasks.graph import Graph
from calispan.tasks.models.files import MOST_BYTES, ModelFiles, Pieces
from calispan.tasks.models.model import Model
from calispan.tasks.models.weight_files import digest_with
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.support.errors import CalispanError, file_errors, one_line, require

FORMATS = {
    "tflite": ("model", "ai-edge-quantizer"),
    "circle": ("model",),
    "onnx": ("onnxruntime",),
}
"""Each format, by its suffix, with the quantizers that its ranges can be exported to."""


def reader_for(suffix: str) -> Reader:
    if suffix == "onnx":
        require("onnxruntime", "onnx")
        require("onnx", "onnx")
        from calispan.tasks.backends.onnx import reader as onnx

        return onnx
    from calispan.tasks.backends.litert import reader as litert

    return litert  # Its files say what they are, so any name will do.


def runtime_for(suffix: str) -> Runtime:
    if suffix == "onnx":
        from calispan.tasks.backends.onnx import runtime as onnx

        return onnx
    from calispan.tasks.backends.litert import runtime as litert

    return litert


def writer_for(suffix: str) -> Writer:
    if suffix == "onnx":
        require("onnx_ir", "onnx")
        from calispan.tasks.backends.onnx import writer as onnx

        return onnx
    from calispan.tasks.backends.litert import writer as litert

    return litert


def packer_for(suffix: str) -> Packer:
    if suffix == "onnx":
        require("onnx_ir", "onnx")
        from calispan.tasks.backends.onnx import packer as onnx

        return onnx
    from calispan.tasks.backends.litert import packer as litert

    return litert


def read_model_file(path: Path) -> Model:
    with file_errors(path):
        if path.stat().st_size > MOST_BYTES:
            raise CalispanError(
                f"{path}: larger than the 2 GB that a model's own file can have. Export it "
                "with its weights in a file of their own."
            )
        content = path.read_bytes()
    with _damage_named(str(path)):
        model = reader_for(path.suffix.lower().lstrip(".")).describe(path, content)
    return replace(model, digest=digest_with(model.file_digest, model.weight_files))


def overriding(model: Model, fed: Collection[str]) -> Model:
    """With those of its optional inputs that are `fed` as inputs like any other."""
    names = tuple(spec.name for spec in model.optional_inputs if spec.name in fed)
    if not names or model.overridden:
        return model
    content = reader_for(model.format).without_defaults(with_content(model).content, names)
    return replace(derived(model, content).model, digest=model.digest, overridden=names)


def with_content(model: Model) -> ModelFiles:
    """With the bytes of the very file that `model` describes."""
    with file_errors(model.label):
        content = model.path.read_bytes()
    if model.overridden:
        content = reader_for(model.format).without_defaults(content, model.overridden)
    if hashlib.sha256(content).hexdigest() != model.file_digest:
        raise CalispanError(f"{model.label}: changed after it was loaded. Start the job again.")
    return ModelFiles(model, content)


def stored_size(model: Model) -> int:
    """In bytes, with its weight files."""
    return sum(path.stat().st_size for path in (model.path, *model.weight_files))


def derived(model: Model, content: bytes, label: str = "") -> ModelFiles:
    """A changed copy of `model`, whose own file exists only in memory."""
    described = reader_for(model.format).describe(model.path, content)
    settings = {x: getattr(model, x) for x in ("state", "scratch", "feedback", "origin", "home")}
    kept = replace(described, label=label or model.label, **settings)
    return ModelFiles(kept.entered_by(model.signature), content)


def working_copy(files: ModelFiles, scratch: Path) -> ModelFiles:
    """With its large weights in that folder, where they are mapped, and never copied again."""
    model = files.model
    with file_errors(scratch, "write"):
        content = writer_for(model.format).moved(files, scratch)
    moved = replace(model, path=scratch / model.path.name, scratch=scratch)
    return files if content is None else derived(moved, content)


def prepare(files: ModelFiles, scheme: Scheme) -> ModelFiles:
    """The same float model, in a form that can be quantized to that scheme."""
    model = files.model
    try:
        with _damage_named(model.label):
            content = writer_for(model.format).prepare(files, scheme)
            return files if content == files.content else derived(model, content)
    except RuntimeError as error:
        raise CalispanError(
            f"{model.label}: cannot be made ready for {scheme.name}: {error} "
            "Export it with a later operator set."
        ) from error


def output_paths(model: Model, path: Path) -> list[Path]:
    """The files that a copy of the model may need."""
    may_be_large = stored_size(model) > MOST_BYTES // 2
    return [path, *[path.with_name(f"{path.name}.data")] * may_be_large]


def exported(files: ModelFiles, original: Model, path: Path) -> dict[Path, Pieces]:
    """Those that it does need, each with its content."""
    weights = path.with_name(f"{path.name}.data")
    contents = writer_for(original.format).exported(files, original, weights.name)
    return dict(zip((path, weights), contents, strict=False))


def read_graph(loaded: ModelFiles) -> Graph:
    with _damage_named(loaded.model.label):
        return reader_for(loaded.model.format).read_graph(loaded)


def open_session(loaded: ModelFiles, probes: Probes) -> Session:
    try:
        with _damage_named(loaded.model.label, ()):
            return runtime_for(loaded.model.format).open_session(loaded, probes)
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
