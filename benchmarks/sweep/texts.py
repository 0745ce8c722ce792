"""Sentences and files. Even and odd seeds draw on different halves of each."""

import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import numpy as np
import skimage

from benchmarks import pretrained


@cache
def sentences(seed):
    """Those of Python's help that are plain prose, since code cannot be read aloud."""
    text = " ".join(" ".join(topics.values()).split())
    found = set(re.split(r"(?<=[.?!]) (?=[A-Z])", text))
    prose = sorted(x for x in found if re.fullmatch(r'[A-Za-z0-9 ,.;:()"-]{30,200}', x))
    return prose[seed % 2 :: 2]


def tokens(count, seed, length=64):
    tokenizer = pretrained.tokenizer_of(pretrained.MINILM, length)
    chosen = np.random.default_rng(seed).choice(sentences(seed), count, replace=False)
    return [
        [
            np.pad(np.int64(x), (0, length - len(x)))[None]
            for x in (e.ids, e.attention_mask, e.type_ids)
        ]
        for e in tokenizer.encode_batch(chosen.tolist())
    ]


def file_ends(count, seed):
    """Magika's view of a file: 1024 bytes from each end, with 256 filling the middle."""
    folders = (Path(x.__file__).parent for x in (matplotlib, np, skimage))
    files = sorted(x for folder in folders for x in folder.rglob("*.*") if x.suffix != ".pyc")
    files = [x for x in files if x.is_file() and x.stat().st_size > 64][seed % 2 :: 2]
    # Each suffix gets the same total chance, or nearly all would be Python.
    _, kinds, counts = np.unique([x.suffix for x in files], return_inverse=True, return_counts=True)
    chances, samples = 1 / counts[kinds] / len(counts), []
    for index in np.random.default_rng(seed).choice(len(files), count, replace=False, p=chances):
        content = files[index].read_bytes()
        head, tail = content[:4096].lstrip()[:1024], content[-4096:].rstrip()[-1024:]
        samples.append([np.int32([[*head, *[256] * (2048 - len(head + tail)), *tail]])])
    return samples
