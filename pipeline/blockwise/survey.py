"""Measure what rounding each matrix to 4 bits costs the outputs, in time linear in the depth.

A matrix's error is measured at the end of its own block. How much of such an error reaches the
outputs is measured for a few blocks, by *probes* that go on to the end, and then interpolated.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from calispan.pipeline.blockwise.walk import Walk
from calispan.tasks.blockwise.grams import summed
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.work.blocks import FLOAT, Boundaries, StandIn
from calispan.tasks.work.survey import Survey, survey_chunk

_PROBES, _LEAST_ERROR = 6, 1e-12


def measure_harms(walk: Walk) -> dict[str, float]:
    """By matrix: the KL divergence of a language model, or else the outputs' share of noise."""
    model, last = walk.model, len(walk.model.blocks) - 1
    formats = model.formats(())
    # The first block is often an embedding, which says little about the next ones.
    starts = sorted(
        {0, *np.linspace(1, last - 1, _PROBES).round().astype(int).tolist()} & {*range(last)}
    )

    def probes(number: int) -> list[str]:
        return [f"probe{start}" for start in starts if start < number]

    def step(number: int, ends: Boundaries, _: Arrays | None) -> Arrays:
        block = model.blocks[number]
        stand_ins = {
            name: StandIn(formats[matrix.name], is_turned)
            for matrix in block.applied
            for name, is_turned in matrix.stored.items()
        }
        whole = model.runnable(block, block.leaving, stand_ins)._replace(runs_often=False)
        survey = Survey(
            whole,
            [list(matrix.stored) for matrix in block.applied],
            block.signals,
            model.logits if number == last else "",
            model.mask,
            probes(number),
            f"probe{number}" if number in starts else "",
        )
        return walk.over_chunks(partial(survey_chunk, survey, ends), summed)

    walk.through("Measuring", lambda number: [FLOAT, *probes(number)], step)
    found, harms = list(map(walk.result, range(last + 1))), defaultdict[str, float](float)
    at_start = np.array([found[start]["together"] for start in starts])
    gains = np.log(found[last]["probes"].clip(_LEAST_ERROR) / at_start.clip(_LEAST_ERROR))
    for number, block in enumerate(model.blocks):
        gain = np.exp(np.interp(number, starts, gains)) if number < last else 1
        for matrix, error in zip(block.applied, found[number]["matrices"], strict=True):
            harms[matrix.name] += float(gain * error) / len(walk.dataset)
    return harms
