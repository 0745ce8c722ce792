"""The account of a model that was quantized in blocks."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from calispan.pipeline.blockwise.cut_model import CutModel
from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.timing import slowest_operators
from calispan.pipeline.quantizing.feeds import Feed, ranked_tensors
from calispan.pipeline.quantizing.request import Request
from calispan.pipeline.quantizing.result import Quantization, still_there
from calispan.pipeline.report.account import Account, activations, check_row
from calispan.tasks import checkers
from calispan.tasks.backends import read_graph, stored_size, with_content
from calispan.tasks.core.scores import Scores
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.schemes.blocks import BlockFormat
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.support.errors import CalispanError, plural
from calispan.tasks.support.text_table import Row

_SAMPLES_FOR_DEPTH = 2


class Attempt(NamedTuple):
    formats: Mapping[str, BlockFormat]
    files: ModelFiles
    scores: Scores


def summarise(
    request: Request,
    cut: CutModel,
    attempts: Sequence[Attempt],
    measured: Collection[str],
    in_float: Collection[str],
    cost: tuple[int, float],
    given: Feed,
    scoring: Feed,
    held_out: bool,
) -> Quantization:
    """`measured` has the matrices that could have 4 bits. `cost` is the size and the speed."""
    model, best, (size, speed), scored = request.model, attempts[-1], cost, scoring.dataset
    kind, verdict = (
        "held-out sample" if held_out else "calibration sample",
        checkers.check(request.target, best.files, ()),
    )
    few = scoring.some(_SAMPLES_FOR_DEPTH).dataset
    account = Account(
        model,
        request.output.name,
        scored.chunk(scored.samples),
        kind,
        given.dataset.samples,
        best.scores,
        size,
        stored_size(model),
        measure_speed=partial(float, speed),
        measure_tensors=partial(
            _ranked,
            model,
            best.files,
            request.output.absolute(),
            scoring._replace(dataset=few.chunk(few.samples)),
        ),
        steps=(),
        exceptions=_exceptions(cut, best, measured, in_float),
        target=request.target,
        flags=request.flags(),
        packing_flags=cut.packing.flags,
        check=str(verdict),
        times=slowest_operators(best.files, scored) if request.explains else (),
    )
    return Quantization(
        _label(cut, best),
        best.scores,
        {_label(cut, attempt): attempt.scores for attempt in reversed(attempts)},
        plural(len(scored), kind),
        tuple(scored.samples),
        held_out,
        size,
        account.float_size,
        integer_weights=cut.packed_share,
        integer_multiply_adds=None,
        io=[],
        exceptions=list(account.exceptions),
        steps=[],
        speed=speed,
        size_note="",
        check=check_row(request.target, verdict),
        blame=[],
        _account=account,
        _find_ranges=_no_ranges,
    )


def _label(cut: CutModel, attempt: Attempt) -> str:
    raised = [x for x in cut.matrices if attempt.formats[x.name].bits != cut.packing.bits]
    share = sum(x.size for x in raised) / sum(x.size for x in cut.matrices)
    return f"GPTQ, {cut.packing}" + (f", {share:.1%} in 8 bits" if raised else "")


def _exceptions(
    cut: CutModel, best: Attempt, measured: Collection[str], in_float: Collection[str]
) -> list[Row]:
    def row(name: str, precision: str, why: str) -> Row:
        return {
            "name": name,
            "op_type": cut.graph.makers[name].op_type,
            "precision": precision,
            "why": why,
        }

    reasons = "its shape or its values fit no kernel for 4 bits", "4 bits would cost most there"
    return [
        *(
            row(reader.name, "8 bits", reasons[matrix.name in measured])
            for matrix in cut.matrices
            if best.formats[matrix.name].bits != cut.packing.bits
            for reader in matrix.readers
        ),
        *(row(name, FLOAT.name, "it was asked for") for name in sorted(in_float)),
    ]


def _ranked(model: Model, quantized: ModelFiles, output: Path, feed: Feed) -> list[Row]:
    exact = with_content(model)
    with open_scheduler("sync", 1) as where:
        rows = ranked_tensors(exact, still_there(quantized, output, model), [feed], where)
    return activations(rows, read_graph(exact))


def _no_ranges() -> NoReturn:
    raise CalispanError(
        "Weights in blocks need no ranges. Call record and estimate_ranges for them."
    )
