"""Samples to calibrate with and samples to score on, which share no photograph and no text.

The seed decides which photographs, and which topics of Python's help, fall on each side.
"""

import re
from pydoc_data.topics import topics

import numpy as np
import skimage.data

from benchmarks import pretrained
from benchmarks.quality.exports import MODELS, TOKENS

GIVEN, SCORED = 200, 64
_COUNTS = (GIVEN, SCORED)


def _divided(sources, seed):
    order = np.random.default_rng(seed).permutation(len(sources))
    return [[sources[i] for i in side] for side in np.split(order, [-(-len(order) * 5 // 8)])]


def photographs(prepare, size, seed):
    """Each side is a list of the model's inputs, with the samples along the first axis."""
    names = (*pretrained.PHOTOGRAPHS, "immunohistochemistry")
    sources = [*(getattr(skimage.data, x)() for x in names), skimage.data.stereo_motorcycle()[0]]
    return [
        [np.array([prepare(x)[None] for x in pretrained.crops(size, count, seed, own)])]
        for own, count in zip(_divided(sources, seed), _COUNTS, strict=True)
    ]


def texts(name, seed):
    """Padded sentences for an encoder, and full windows of running text for a language model."""
    causal = name == "distilgpt2"
    # Both encoders have the vocabulary of uncased BERT.
    repository = MODELS[name if causal else "minilm"][0]
    tokenizer = pretrained.tokenizer_of(repository)
    random, seen, sides = np.random.default_rng(seed), set(), []
    for own, count in zip(_divided(sorted(topics.values()), seed), _COUNTS, strict=True):
        text = " ".join(" ".join(own).split())
        found = dict.fromkeys(re.split(r"(?<=[.?!]) (?=[A-Z])", text))
        found = [x for x in found if len(x) > 20 and x not in seen]  # Topics repeat each other.
        seen.update(found)
        if causal:
            ids = tokenizer.encode(" ".join(found)).ids
            rows = [ids[i : i + TOKENS] for i in range(0, len(ids) - TOKENS, TOKENS)]
        else:
            rows = [x.ids for x in tokenizer.encode_batch(found) if len(x.ids) <= TOKENS]
        inputs = np.zeros((2, count, 1, TOKENS), np.int64)
        for sample, row in enumerate(random.choice(len(rows), count, replace=False)):
            inputs[0, sample, 0, : len(rows[row])] = rows[row]
            inputs[1, sample, 0, : len(rows[row])] = 1
        sides.append(list(inputs))
    return sides
