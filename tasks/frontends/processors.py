"""A Hugging Face model's own tokenizer, image processor or feature extractor."""

from os import PathLike
from pathlib import Path
from typing import Any

from calispan.tasks.frontends.hub import HUB, hub_folder, pretrained, read_settings
from calispan.tasks.support.errors import CalispanError

TEXT, IMAGES, AUDIO = "text", "images", "audio"
_CLASSES = {TEXT: "AutoTokenizer", IMAGES: "AutoImageProcessor", AUDIO: "AutoFeatureExtractor"}
_OF_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


def find_processor(given: str | PathLike[str]) -> tuple[Path, str]:
    """The folder of a path or a hub name, and how a command names it again."""
    if (path := Path(given)).exists():
        return (folder := (path if path.is_dir() else path.parent).absolute()), str(folder)
    if not isinstance(given, str) or given.startswith((".", "/", "~")) or given.endswith(".json"):
        raise CalispanError(f"{given}: there is no such folder. Give one, or a name on the hub.")
    return hub_folder(given), HUB + given.removeprefix(HUB)


def kind_of(folder: Path) -> str:
    """What the folder's processor takes, or "" if it has none."""
    joint = read_settings(folder / "processor_config.json")
    own = read_settings(folder / "preprocessor_config.json")
    if own := own or joint.get("feature_extractor") or joint.get("image_processor") or {}:
        return AUDIO if "sampling_rate" in own else IMAGES
    return TEXT if any((folder / name).exists() for name in _OF_TOKENIZERS) else ""


def load_processor(folder: Path, kind: str, label: str) -> Any:
    return pretrained(_CLASSES[kind], folder, label)


def class_names(folder: Path | None) -> tuple[str, ...]:
    """Those of the model's configuration, in the order of its scores."""
    names = read_settings(folder / "config.json").get("id2label") if folder else None
    if not isinstance(names, dict):
        return ()
    return tuple(str(names.get(str(number), "")) for number in range(len(names)))
