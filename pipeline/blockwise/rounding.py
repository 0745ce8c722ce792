"""Round the blocks in turn: each layer from the quantized model's input, to the float's output."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from calispan.pipeline.blockwise.walk import Walk
from calispan.tasks.backends.protocol import Rounded
from calispan.tasks.blockwise.grams import Learnt, solved
from calispan.tasks.core.statistic import Arrays
from calispan.tasks.graph.blocks import Block, Stage
from calispan.tasks.graph.matrices import Matrix
from calispan.tasks.schemes.blocks import BlockFormat, PackedWeight
from calispan.tasks.work.blocks import (
    FLOAT,
    QUANTIZED,
    Boundaries,
    Rows,
    StandIn,
    Watch,
    advance,
    chunk_grams,
    round_piece,
    row_pieces,
)

Formats = Mapping[str, BlockFormat]
_TOKENS_FOR_AN_INPUT = 12
"""More hardly change a Gram matrix, so a stage that saves nothing may pass over some chunks."""


def round_blocks(walk: Walk, formats: Formats) -> Iterator[Rounded]:
    """The work is done at once. What it gives is read back one block at a time."""
    walk.through("Rounding", lambda _: (FLOAT, QUANTIZED), partial(_round_block, walk, formats))
    return (
        (matrix, formats[matrix.name], weight)
        for number, block in enumerate(walk.model.blocks)
        for matrix, weight in _decoded(block, walk.result(number)).items()
    )


def _round_block(
    walk: Walk, formats: Formats, number: int, ends: Boundaries, earlier: Arrays | None
) -> Arrays:
    block, halfway = walk.model.blocks[number], tuple[str, ...]()
    weights = {} if earlier is None else _decoded(block, earlier)
    for stage in block.stages:
        # The last stage needs most of the float block anyway, so it runs all of it.
        finishes = stage is block.stages[-1] and bool(stage.aim)
        own = ends if finishes else ends._replace(after=None)
        if earlier is None:
            learnt = _learn(walk, block, stage, _stand_ins(weights, formats), own)
            weights |= _round_stage(walk, formats, block, stage, learnt)
        elif own.after:  # By the same way as at first, since other kernels would give other bits.
            _learn(walk, block, stage, _stand_ins(weights, formats), own)
        halfway = (stage.source,) * finishes
    if ends.after:
        later = block._replace(entering=(*block.entering, *halfway))
        rest = walk.model.runnable(later, block.leaving, _stand_ins(weights, formats))
        walk.over_chunks(partial(advance, rest, bool(halfway), ends), list)
    return {
        f"{field}-{place}": values
        for place, weight in enumerate(weights.values())
        for field, values in weight._asdict().items()
    }


def _learn(
    walk: Walk, block: Block, stage: Stage, stand_ins: Mapping[str, StandIn], ends: Boundaries
) -> Learnt | None:
    model, (matrices, source, aim) = walk.model, stage
    if not source:
        return None
    rows, columns = matrices[0].shape
    watch = Watch(source, columns, aim, columns if aim == source else rows, model.mask)
    quantized = model.runnable(block, list(filter(None, (source, aim))), stand_ins)
    exact = model.runnable(block, [aim, *(ends.leaving if ends.after else ())], {}) if aim else None
    work, enough = (
        partial(chunk_grams, exact, quantized, watch, ends),
        _TOKENS_FOR_AN_INPUT * columns,
    )
    step = 1 if ends.after else int(walk.tokens / enough)
    # A layer may see far fewer tokens than the model does, as one after pooling does.
    quickly = step > 1 and walk.over_chunks(work, partial(solved, fewest=enough // 3), step)
    return quickly or walk.over_chunks(work, solved)


def _round_stage(
    walk: Walk, formats: Formats, block: Block, stage: Stage, learnt: Learnt | None
) -> dict[Matrix, PackedWeight]:
    model, (matrices, source, aim) = walk.model, stage
    known, predictor = learnt or (None, None)
    predictor, shifts = (predictor, None) if aim == source else (None, predictor)
    pieces = [
        Rows(x.name, values[own], formats[x.name], None if shifts is None else shifts[own])
        for x in matrices
        for values in [x.values(model.graph.constants)]
        for own in row_pieces(*x.shape)
    ]
    done = list(zip(pieces, walk.over(pieces, partial(round_piece, known, predictor)), strict=True))
    by_matrix = {x: [weight for piece, weight in done if piece.name == x.name] for x in matrices}
    return {
        x: PackedWeight(*map(np.vstack, zip(*own, strict=True))) for x, own in by_matrix.items()
    }


def _stand_ins(weights: Mapping[Matrix, PackedWeight], formats: Formats) -> dict[str, StandIn]:
    return {
        name: StandIn(formats[matrix.name], is_turned, weight)
        for matrix, weight in weights.items()
        for name, is_turned in matrix.stored.items()
    }


def _decoded(block: Block, saved: Arrays) -> dict[Matrix, PackedWeight]:
    matrices = (matrix for stage in block.stages for matrix in stage.matrices)
    return {
        matrix: PackedWeight(*(saved[f"{field}-{place}"] for field in PackedWeight._fields))
        for place, matrix in enumerate(matrices)
    }
