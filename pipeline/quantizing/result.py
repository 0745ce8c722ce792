"""Quantization: what `quantize` made, and how good it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.measuring.raised_layers import exception_rows
from calispan.pipeline.measuring.sizes import why_so_large
from calispan.pipeline.measuring.timing import slowest_operators
from calispan.pipeline.quantizing.evaluator import RuntimeEvaluator
from calispan.pipeline.quantizing.feeds import Feed, ranked_tensors
from calispan.pipeline.quantizing.own_ranges import own_ranges
from calispan.pipeline.quantizing.preparing import Prepared
from calispan.pipeline.quantizing.request import Request, prepared_names
from calispan.pipeline.report.account import Account, activations, check_row
from calispan.pipeline.report.model_charts import ModelPlots
from calispan.tasks.backends import (
    derived,
    overriding,
    read_graph,
    stored_size,
    with_content,
    writer_for,
)
from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.checkers.verdict import Verdict
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.frontends import load_model
from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import EQUALISED, Edits
from calispan.tasks.graph.lineage import Lineage
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.search.blame import blamed
from calispan.tasks.search.evaluator import Trial, score_one
from calispan.tasks.search.tuning import Tuning
from calispan.tasks.storage.scratch import Scratch
from calispan.tasks.support.errors import plural
from calispan.tasks.support.text_table import Row, html_table, text_table
from calispan.tasks.targets.recipe import Recipe

_SAMPLES_FOR_DEPTH = 32
Preparing = Callable[[Sequence[Feed], Path], Prepared]


class Finished(NamedTuple):
    trial: Trial
    files: ModelFiles
    size: int
    speed: float
    verdict: Verdict


@dataclass(frozen=True, repr=False)
class Quantization(ModelPlots):
    """What `quantize` chose, and the scores of every candidate that ran, best first."""

    method: str
    scores: Scores
    candidates: Mapping[str, Scores]
    candidates_scored_on: str
    """Which samples chose among them, in words."""
    scored_samples: tuple[int, ...]
    held_out: bool
    size: int
    """The file's, in bytes."""
    float_size: int
    integer_weights: float | None
    """The share of weights that are stored as integers, or None if the model has none."""
    integer_multiply_adds: float | None
    io: list[Row]
    """Each integer input and output, with its scale and zero point."""
    exceptions: list[Row]
    """The operators that have more precision than the rest, and why."""
    steps: list[Row]
    """What each step of `auto` gained, and whether it was kept."""
    speed: float
    """As a multiple of the float model's, on one thread of this machine."""
    size_note: str
    """Why the file is hardly smaller than the float model's, if it is."""
    check: Row
    """The `target`, `how` it was checked and `by` what, and a `summary` of that."""
    blame: list[Row]
    """With a report, the layers whose precision restores most, and what they gain together."""
    _account: Account = field(compare=False)
    _find_ranges: Callable[[], Ranges] = field(compare=False)

    @cached_property
    def ranges(self) -> Ranges:
        """If the model was simplified, asking for them records it once more."""
        return self._find_ranges()

    def rows(self) -> list[Row]:
        return [{"method": name, **scores.row()} for name, scores in self.candidates.items()]

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, as `quantize --json` prints it."""
        plain = ("held_out", "size", "float_size", "integer_weights", "integer_multiply_adds")
        return {
            "method": self.method,
            **self.scores.to_dict(),
            **{
                name: getattr(self, name)
                for name in (
                    *plain,
                    "io",
                    "exceptions",
                    "steps",
                    "speed",
                    "size_note",
                    "check",
                    "blame",
                )
            },
            "candidates": self.rows(),
            "scored_samples": list(self.scored_samples),
        }

    def __repr__(self) -> str:
        return f"<Quantization by {self.method}: {self.scores}>"

    def __str__(self) -> str:
        return text_table(self.rows())

    def _repr_html_(self) -> str:
        return html_table(repr(self)[1:-1], self.rows())


def summarise(
    request: Request,
    preparing: Preparing,
    lineage: Lineage,
    tuning: Tuning,
    final: RuntimeEvaluator,
    finished: Finished,
    given: Dataset,
    calibration: Sequence[Feed],
) -> Quantization:
    best, quantized, size, speed, verdict = finished
    model, (recipe, outcome, scores, _), scored = request.model, best, final.feeds[0].dataset
    assert outcome and scores
    others = (trial for label, trial in tuning.tried.items() if label != recipe.label)
    ranked = [
        best if tuning.evaluator is final else score_one(tuning.evaluator, recipe),
        *sorted(others, key=lambda trial: trial.merit(request.goal), reverse=True),
    ]
    kind = "held-out sample" if recipe.held_out else "calibration sample"
    ranges = next(each for each in tuning.candidates if each.method == recipe.method)
    ranges = replace(ranges, method=recipe.label)
    few = [
        Feed(x, data.chunk(data.samples)) for x, data in final.on_fewer(_SAMPLES_FOR_DEPTH).feeds
    ]
    edits = final.builder.float_edits(recipe)
    costs = final.costs.with_rotations(final.graph, edits.inputs)
    weights, float_size = costs.weight_share(outcome.integer), stored_size(model)
    stored = sum(count for count, _ in costs.weights.values())
    size_note = why_so_large(size, float_size, stored, weights)
    gains = (tuning.gains or recipe.steps).items()
    account = Account(
        model,
        request.output.name,
        scored.chunk(scored.samples),
        kind,
        given.samples,
        scores,
        size=size,
        float_size=float_size,
        size_note=size_note,
        measure_speed=partial(float, speed),
        measure_tensors=partial(
            _rank_again,
            model,
            preparing,
            edits,
            few,
            quantized,
            request.output.absolute(),
        ),
        steps=[{"step": x, "gain_db": gain, "kept": x in recipe.steps} for x, gain in gains],
        exceptions=exception_rows(lineage, recipe, outcome.integer),
        target=recipe.target,
        io=request.io,
        flags=request.flags(),
        check=str(verdict),
        blame=_blame_rows(lineage, final, best) if request.explains else None,
        times=slowest_operators(final.feeds[0].into(quantized), scored) if request.explains else (),
    )
    return Quantization(
        recipe.label,
        scores,
        {trial.recipe.label: trial.scores for trial in ranked if trial.scores},
        plural(tuning.evaluator.samples, "calibration sample" if request.goal.asks_more else kind),
        tuple(scored.samples),
        recipe.held_out,
        account.size,
        account.float_size,
        integer_weights=weights,
        integer_multiply_adds=costs.multiply_add_share(outcome.computing),
        io=_io_rows(final.graph, recipe, outcome),
        exceptions=list(account.exceptions),
        steps=list(account.steps or ()),
        speed=speed,
        size_note=size_note,
        check=check_row(recipe.target, verdict),
        blame=list(account.blame or ()),
        _account=account,
        _find_ranges=partial(replace, ranges)
        if lineage.before is lineage.after
        else partial(own_ranges, ranges, model, calibration),
    )


def still_there(quantized: ModelFiles, output: Path, model: Model) -> ModelFiles:
    """Once the job has ended, a large quantized model is only in its `output`."""
    if quantized.model.scratch and not quantized.model.scratch.exists():
        return with_content(overriding(load_model(output), model.overridden))
    return quantized


def _rank_again(
    model: Model,
    preparing: Preparing,
    edits: Edits,
    feeds: Sequence[Feed],
    quantized: ModelFiles,
    output: Path,
) -> list[Row]:
    """The tuned float model is made anew, so that no result has to hold it."""
    quantized = still_there(quantized, output, model)
    with Scratch() as scratch, open_scheduler("sync", 1) as where:
        exact = preparing(feeds, scratch.folder).files
        if edits.layers:
            exact = derived(exact.model, writer_for(model.format).edit(exact, edits))
        rows = activations(ranked_tensors(exact, quantized, feeds, where), read_graph(exact))
        named = [{**row, "name": row["name"].removesuffix(EQUALISED)} for row in rows]
    # Preparing a model moves its operators, and a reader knows them by the keys of their own file.
    names = prepared_names(model)
    own = {names[t.key]: {"key": str(t.key), "op_type": t.op_type} for t in model.tensors}
    return [row | own[row["name"]] for row in named if row["name"] in own]


def _blame_rows(lineage: Lineage, final: RuntimeEvaluator, best: Trial) -> list[Row]:
    rows = []
    for unit, gain in blamed(final, best):
        first, *_ = own = [x for name in unit.operators for x in lineage.forebears(name)]
        others = [x.name for x in own if not lineage.heirs([x.name]) <= lineage.heirs([first.name])]
        named = {"name": first.name, "op_type": first.op_type}
        rows.append({**named, "gain_db": round(gain, 2), "with": list(dict.fromkeys(others))})
    return rows


def _io_rows(graph: Graph, recipe: Recipe, outcome: Outcome) -> list[Row]:
    return [
        {"side": side, "name": name, **outcome.grids[name]._asdict()}
        for side, names in (("input", graph.inputs), ("output", graph.outputs))
        for name in names
        if name in recipe.io and recipe.io[name].scheme != FLOAT
    ]
