"""Export a causal language model with its key-value cache, under the names that Optimum gives."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from calispan.tasks.frontends import pytorch

# Rows, new tokens and cached ones: the example to export with, a step of decoding, and a prompt.
_SHAPES = ((2, 7, 5), (1, 1, 4), (2, 6, 0))
_SIDES = ("key", "value")


class _WithCache(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.m, self._names, self.training = model, names, False
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._keyword = "cache" if is_renamed else "past_key_values"

    def forward(self, *given: Any) -> dict[str, Any]:
        cache, pasts = DynamicCache(), given[len(self._names) :]
        for past in pasts:  # With a symbol of its own for each length, tracing is far slower.
            torch._check(past.shape[0] == given[0].shape[0])
            torch._check(past.shape[2] == pasts[0].shape[2])
        for layer in range(len(pasts) // 2):
            cache.update(pasts[2 * layer], pasts[2 * layer + 1], layer)
        named = dict(zip(self._names, given, strict=False))
        logits = self.m(**named, **{self._keyword: cache}, use_cache=True).logits
        return {"logits": logits, **_by_name("present", cache)}


def _by_name(prefix: str, cache: Any) -> dict[str, Any]:
    return {
        f"{prefix}.{number}.{side}": values
        for number, layer in enumerate(cache.layers)
        for side, values in zip(_SIDES, (layer.keys, layer.values), strict=True)
    }


def export(model: Any, label: str, path: Path) -> bool:
    """False, with nothing written, if its state is no plain cache of keys and values."""
    with pytorch.failure_named(label, "fails in PyTorch"), torch.no_grad():
        found = model(torch.zeros((1, 2), dtype=torch.int64), use_cache=True)
    cache = next((x for x in found.values() if type(x) is DynamicCache), None)
    layers = cache.layers if cache is not None else ()
    if not layers or not all(torch.is_tensor(getattr(x, "keys", None)) for x in layers):
        return False
    taken, pasts = inspect.signature(model.forward).parameters, _by_name("past_key_values", cache)
    names = ["input_ids", "attention_mask", *["position_ids"] * ("position_ids" in taken)]
    random, batches = np.random.default_rng(0), []
    for rows, new, past in _SHAPES:
        ids = random.integers(found.logits.shape[-1], size=(rows, new))
        mask = np.ones((rows, past + new), np.int64)
        mask[1:, 1] = 0  # So that the mask is checked too.
        positions = np.tile(np.arange(past, past + new), (rows, 1))
        caches = (random.normal(size=(rows, x.shape[1], past, x.shape[3])) for x in pasts.values())
        batches.append([*[ids, mask, positions][: len(names)], *caches])
    axes = {"input_ids": {1: "sequence"}, "attention_mask": {1: "total_sequence"}}
    axes |= {name: {2: "past_sequence"} for name in pasts}
    call = pytorch.Call(_WithCache(model, names), [*names, *pasts], by_name=False)
    pytorch.export(call, batches, label, path, axes)
    return True
