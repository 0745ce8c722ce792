"""A saved Hugging Face model, exported with inputs from its own processor."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calispan.tasks.backends import FORMATS, read_model_file
from calispan.tasks.frontends import exports, processors
from calispan.tasks.frontends.hub import (
    ONNX_FILES,
    WEIGHTS,
    pretrained,
    read_settings,
    settings_files,
)
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing, log, require

_SENTENCES = ("It is a fine day, and we walk to the sea.", "Nobody came.", "So what is the time?")
_PICTURES, _SECONDS = ((96, 128), (120, 90), (64, 64)), (1.5, 0.7, 1.0)
_NAMES = {"input_values": {1: "samples"}, "pixel_values": {2: "height", 3: "width"}}


def from_folder(folder: Path, label: str, to: str) -> Model:
    """If it has no PyTorch weights, a model file in it is taken as it is."""
    weights, config = _weights(folder), read_settings(folder / "config.json")
    if not (weights and config):
        if not (file := _model_file(folder)):
            raise CalispanError(
                f"{label}: is no saved model. Expected config.json with model.safetensors, as "
                "save_pretrained writes them, or a model.onnx."
            )
        return replace(read_model_file(file), label=label, home=folder)
    # A decoder's inputs come from generating, which no sample of the data does.
    kind = "".join(config.get("architectures") or ["Model"])
    generates = kind.endswith(("Generation", "Model")) and "Detr" not in kind
    if encodes := bool(config.get("is_encoder_decoder")) and generates:
        log.info(f"{label} has an encoder and a decoder. Only the encoder is taken.")
    name = f"{'encoder_' * encodes}model.{to}"
    write = partial(_export, folder, label, config, encodes)
    found = exports.cached(label, name, [*weights, *settings_files(folder)], write)
    return replace(found, home=folder)


def is_saved_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and bool(_weights(folder) or _model_file(folder))


def _weights(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS)), [])


def _model_file(folder: Path) -> Path | None:
    names = (*ONNX_FILES, *(f"model.{suffix}" for suffix in FORMATS))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _export(folder: Path, label: str, config: Mapping[str, Any], encodes: bool, path: Path) -> None:
    torch, transformers = require("torch", "hf"), require("transformers", "hf")
    from calispan.tasks.frontends import pytorch

    own = (x for x in config.get("architectures") or () if hasattr(transformers, x))
    model, loading = pretrained(
        next(own, "AutoModel"),
        folder,
        label,
        attn_implementation="eager",
        dtype=torch.float32,
        output_loading_info=True,
    )
    # They would be random, unless they only serve training, or an output that is left out.
    if absent := sorted(x for x in loading["missing_keys"] if not _is_spare(x)):
        raise CalispanError(
            f"{label}: its weights lack {listing(absent, 3)}. Save the whole model again."
        )
    model = model.get_encoder() if encodes else model
    if path.suffix == ".onnx" and type(model).__name__.endswith(("CausalLM", "LMHeadModel")):
        from calispan.tasks.frontends import decoders

        if decoders.export(model, label, path):
            return
    model.config.use_cache = False
    examples = _examples(folder, label, model)
    if path.suffix != ".onnx" and "pixel_values" not in examples[0]:
        raise CalispanError(
            f"{label}: a {path.suffix} file has fixed shapes, which only data can tell. Load the "
            "model in Python, and give the module with samples of one length. Or write .onnx."
        )
    dropped = ("pooler_output",) if any("pooler" in x for x in loading["missing_keys"]) else ()
    call = pytorch.Call(model, tuple(examples[0]), by_name=True, dropped=dropped)
    axes = {x: _NAMES.get(x, {1: "sequence"}) for x in examples[0]}
    pytorch.export(call, [list(x.values()) for x in examples], label, path, axes)


def _is_spare(weights: str) -> bool:
    return "pooler" in weights or weights.endswith("masked_spec_embed")


def _examples(folder: Path, label: str, model: Any) -> list[dict[str, Any]]:
    """Batches of several sizes. Padding is among them, so that the mask is checked too."""
    if not (kind := processors.kind_of(folder)) and model.main_input_name == "input_ids":
        return _token_examples(model)
    if not kind:
        raise CalispanError(
            f"{label}: has no tokenizer or processor, so its inputs are unknown. Save that into "
            "the same folder, with its save_pretrained."
        )
    processor, random = processors.load_processor(folder, kind, label), np.random.default_rng(0)
    if kind == processors.TEXT:
        batches = [_padded([processor(x) for x in own]) for own in (_SENTENCES, _SENTENCES[1:2])]
    elif kind == processors.IMAGES:
        from PIL import Image

        images = (Image.fromarray(random.integers(0, 256, (*x, 3), np.uint8)) for x in _PICTURES)
        batches = [processor(image, return_tensors="np") for image in images]
    else:
        rate = processor.sampling_rate
        sounds = (random.normal(0, 0.1, int(x * rate)).astype(np.float32) for x in _SECONDS)
        batches = [processor(x, sampling_rate=rate, return_tensors="np") for x in sounds]
    taken = [x for x in inspect.signature(model.forward).parameters if x in batches[0]]
    if model.main_input_name not in taken:
        raise CalispanError(
            f"{label}: takes {model.main_input_name}, but its processor gives "
            f"{listing(batches[0])}. Load the model in Python, and give the module with its inputs."
        )
    return [{name: np.asarray(batch[name]) for name in taken} for batch in batches]


def _token_examples(model: Any) -> list[dict[str, Any]]:
    """For a checkpoint that was saved without its tokenizer."""
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)
    random, size = np.random.default_rng(0), model.config.vocab_size
    rows = [
        dict(
            zip(
                names,
                (random.integers(size // 2, size, n).tolist(), [1] * n, [0] * n),
                strict=False,
            )
        )
        for n in (9, 5, 7)
    ]
    return [{x: np.array(y) for x, y in _padded(own).items()} for own in (rows, rows[1:2])]


def _padded(rows: Sequence[Mapping[str, list[int]]]) -> dict[str, list[list[int]]]:
    """With zeros, since not every tokenizer has a token for it."""
    longest = max(len(row["input_ids"]) for row in rows)
    return {x: [row[x] + [0] * (longest - len(row[x])) for row in rows] for x in rows[0]}
