"""Find a Hugging Face repository's files, in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calispan.tasks.storage.paths import read_optional
from calispan.tasks.support.errors import CalispanError, one_line, require

HUB = "hf:"
SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja")
"""The files that configure a model and its processor. Code is never among them."""
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
ONNX_FILES = ("model.onnx", "encoder_model.onnx", "onnx/model.onnx")


def hub_folder(given: str, weights: bool = False) -> Path:
    """The hub's own cache keeps the files. Of several forms of the weights, one is fetched."""
    hub, (name, _, revision) = require("huggingface_hub", "hf"), _split(given)
    kinds = [*([x] for x in WEIGHTS), [f"{x}*" for x in ONNX_FILES]] if weights else [[]]
    for patterns in kinds:
        try:
            found = hub.snapshot_download(
                name, revision=revision or None, allow_patterns=[*SETTINGS, *patterns]
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise CalispanError(
                f"{given}: cannot get it from the Hugging Face hub ({reason}). Check the name and "
                "the network, and set HF_TOKEN if it is private. Or give a folder that has it."
            ) from error
        if any(file for pattern in patterns for file in Path(found).glob(pattern)):
            break
    return Path(found)


def _split(given: str) -> tuple[str, str, str]:
    return given.removeprefix(HUB).partition("@")


def settings_files(folder: Path) -> list[Path]:
    """With those of its modules, such as a sentence encoder's pooling, but no list of weights."""
    modules = [folder, *sorted(folder.glob("[0-9]_*/"))]
    found = (file for module in modules for pattern in SETTINGS for file in module.glob(pattern))
    return sorted(x for x in found if x.is_file() and not x.name.endswith(".index.json"))


def read_settings(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(read_optional(path) or "{}"))
    except (ValueError, TypeError, RecursionError) as error:
        raise CalispanError(f"{path}: not a JSON object. Download it again.") from error


def pretrained(kind: str, folder: Path, label: str, **options: Any) -> Any:
    """What that class of transformers makes of the folder, with none of the folder's own code."""
    with _quietly(transformers := require("transformers", "hf")):
        try:
            return getattr(transformers, kind).from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, **options
            )
        except MemoryError:
            raise
        except Exception as error:  # It raises all kinds.
            if "trust_remote_code" in str(error):
                raise CalispanError(
                    f"{label}: needs the repository's own code, which calispan never runs. If you "
                    "trust it, load the model in Python, and give the module."
                ) from error
            raise CalispanError(
                f"{label}: {kind} cannot load it ({one_line(error)[:300]}). Give a folder as "
                "save_pretrained writes it, for both the model and its processor."
            ) from error


@contextmanager
def _quietly(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
