"""Run a decoder as a program does that generates text: a prompt, and then token by token."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.backends import open_session
from calispan.tasks.backends.protocol import Probes
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.roles import BRANCH, CACHE, IDS, MASK, presents_among, roles_of


class Decoded(NamedTuple):
    logits: NDArray[Any]
    """A row for each token that came alone."""
    seconds: float
    """For the quickest of them."""


def decode(files: ModelFiles, sample: Mapping[str, NDArray[Any]], most: int) -> Decoded:
    """The sample's last tokens come alone. Raises ValueError if it has too few."""
    model, session = files.model, open_session(files, Probes(as_stored=True))
    pairs = list(zip(roles_of(model.inputs), (sample[x.name] for x in model.inputs), strict=True))
    presents, length = presents_among(model.outputs), dict(pairs)[IDS].shape[-1]
    logits = next(place for place in range(len(model.outputs)) if place not in presents)
    caches = [values for role, values in pairs if role == CACHE]
    start, rows, times = 0, [], []
    for stop in range(max(1, length - most), length + 1):
        inputs = []
        for role, values in pairs:
            if role in (CACHE, BRANCH):
                inputs.append(caches.pop(0) if role == CACHE else np.full_like(values, start > 0))
            else:
                inputs.append(values[..., 0 if role == MASK else start : stop].copy())
        began = time.perf_counter()
        session.run(inputs)
        times.append(time.perf_counter() - began)
        outputs = session.outputs()
        start, caches = stop, [outputs[place] for place in presents]
        rows.append(outputs[logits][0, -1].copy())
    return Decoded(np.stack(rows[1:]), min(times[1:]))
