"""Round some rows of a matrix to blocks of few bits.

Each block's grid is found first, so the columns can be rounded in any order and the file needs no
permutation. Then GPTQ (Frantar et al. 2022) takes them by falling power.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.blockwise import loops
from calispan.tasks.blockwise.grams import Compensation
from calispan.tasks.schemes.blocks import BlockFormat, PackedWeight
from calispan.tasks.support.blas import one_thread

Floats = NDArray[np.float32]
_COLUMNS_AT_ONCE = 32
# How much of a block's range the grid covers, in the candidates. A step is about 0.07 of it.
_COVERED = np.linspace(1.06, 0.76, 11, dtype=np.float32)[:, np.newaxis]
_LEAST_SCALE = 1e-20


def round_rows(rows: NDArray[Any], form: BlockFormat, known: Compensation | None) -> PackedWeight:
    """To the nearest step, if nothing is known of the inputs."""
    weights = np.ascontiguousarray(rows.T, np.float32)
    importance = known.importance if known else np.ones(len(weights), np.float32)
    scales, zeros = _grids(weights, importance / importance.mean(), form)
    grids, blocks = (
        np.stack([scales, zeros], dtype=np.float32),
        np.arange(len(weights)) // form.block,
    )
    if known:
        with one_thread():
            steps = _compensated(weights, known, blocks, grids, form)
    else:
        steps = (np.rint(weights / grids[0, blocks]) + grids[1, blocks]).clip(*form.limits)
    padding = zeros[-1:].repeat(-len(weights) % form.block, axis=0)
    whole = np.ascontiguousarray(np.vstack([steps, padding]).astype(np.uint8).T)
    return PackedWeight(form.packed(whole), scales.T.copy(), zeros.T.astype(np.uint8, order="C"))


def _grids(weights: Floats, importance: Floats, form: BlockFormat) -> tuple[NDArray[Any], Floats]:
    """Scales and zero points, as blocks by outputs, for the least weighted error."""
    (low, high), found = form.limits, []
    for start in range(0, len(weights), form.block):
        own = slice(start, start + form.block)
        below, above = -weights[own].min(axis=0, initial=0), weights[own].max(axis=0, initial=0)
        if form.zero_points:
            scales = np.maximum((below + above) / high, _LEAST_SCALE) * _COVERED
            centred = high / 2 + (below - above) / (2 * scales)
            scales, zeros = (
                np.vstack([scales] * 2),
                np.vstack([np.floor(centred), np.ceil(centred)]),
            )
        else:
            widest = np.maximum(below / (form.middle - low), above / (high - form.middle))
            scales = np.maximum(widest, _LEAST_SCALE) * (
                _COVERED if form.bits < 8 else np.ones((1, 1), np.float32)
            )
            zeros = np.full_like(scales, form.middle)
        zeros = zeros.clip(low, high)
        found.append(best := np.stack([scales[0], zeros[0]]))
        if len(scales) > 1:
            loops.try_grids(weights[own], importance[own], scales, zeros, low, high, best)
    scales, zeros = np.stack(found, axis=1)
    return form.as_stored(scales), zeros


def _compensated(
    weights: Floats, known: Compensation, blocks: NDArray[Any], grids: Floats, form: BlockFormat
) -> Floats:
    wanted, blocks = weights[known.order], blocks[known.order]
    steps, errors = np.empty((2, *wanted.shape), np.float32)
    for stop in range(len(wanted), 0, -_COLUMNS_AT_ONCE):
        own = slice(max(0, stop - _COLUMNS_AT_ONCE), stop)
        targets = wanted[own] + known.feedback[stop:, own].T @ errors[stop:]
        feedback = np.ascontiguousarray(known.feedback[own, own])
        loops.round_columns(
            wanted[own],
            targets,
            feedback,
            blocks[own],
            grids,
            *form.limits,
            steps[own],
            errors[own],
        )
    return np.asarray(steps[np.argsort(known.order)])
