"""Passages of Python's help to calibrate with, others to score on, and licences as other text."""

import re
from importlib.metadata import distributions
from pydoc_data.topics import topics

import numpy as np

TOKENS, GIVEN, SCORED = 128, 128, 16
_LICENSED = ("numpy", "scipy", "pillow", "matplotlib")


def _licences():
    packages = (x for name in _LICENSED for x in distributions(name=name))
    files = (x for package in packages for x in package.files if "LICEN" in x.name.upper())
    return [x.read_text() for x in sorted(files, key=str)]


def passages(tokenizer):
    """The three sets share no sentence. Each passage is a text with its first 128 ids."""
    random, seen = np.random.default_rng(0), set()
    helps = random.permutation(np.array(sorted(topics.values()), object))
    sides = (*np.split(helps, [len(helps) * 3 // 4]), _licences())
    for sources, count in zip(sides, (GIVEN, SCORED, SCORED), strict=True):
        sentences = dict.fromkeys(
            re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join(" ".join(sources).split()))
        )
        words = " ".join(x for x in sentences if x not in seen).split()
        seen.update(sentences)
        texts = [" ".join(words[i : i + TOKENS]) for i in range(0, len(words) - TOKENS, TOKENS)]
        texts = [texts[i] for i in random.choice(len(texts), count, replace=False)]
        yield texts, np.array([tokenizer(text).input_ids[:TOKENS] for text in texts])
