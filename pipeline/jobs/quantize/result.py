"""Quantization: what `quantize` made, and how good it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from calispan.pipeline.execution.schedulers import open_scheduler
from calispan.pipeline.jobs.quantize.feeds import Feed, ranked_tensors
from calispan.pipeline.jobs.quantize.preparing import with_plain_weights
from calispan.pipeline.jobs.quantize.request import Request, prepared_names
from calispan.pipeline.jobs.quantize.trials import Trial, Trials, merit
from calispan.pipeline.jobs.quantize.tuning import Tuning
from calispan.pipeline.jobs.raised_layers import exception_rows
from calispan.pipeline.report.account import Account, activations, target_flags
from calispan.pipeline.report.model_charts import ModelPlots
from calispan.tasks.backends import backend_for, derived, prepare, read_graph, stored_size
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.graph import Graph
from calispan.tasks.graph.costs import Costs
from calispan.tasks.graph.edits import EQUALISED, Edits
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import plural
from calispan.tasks.support.text_table import Row, html_table, text_table

_SAMPLES_FOR_DEPTH = 32


@dataclass(frozen=True, repr=False)
class Quantization(ModelPlots):
    """What `quantize` chose, and the scores of every candidate that ran, best first."""

    ranges: Ranges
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
    _account: Account = field(compare=False)

    @property
    def method(self) -> str:
        return self.ranges.method

    def rows(self) -> list[Row]:
        return [{"method": name, **scores.row()} for name, scores in self.candidates.items()]

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain data, as `quantize --json` prints it."""
        plain = ("held_out", "size", "float_size", "integer_weights", "integer_multiply_adds")
        return {
            "method": self.method,
            **self.scores.to_dict(),
            **{
                name: getattr(self, name) for name in (*plain, "io", "exceptions", "steps", "speed")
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
    tuning: Tuning,
    trials: Trials,
    best: Trial,
    size: int,
    costs: Costs,
    speed: float,
    given: Dataset,
    held_out: bool,
) -> Quantization:
    model, (recipe, built, scores, _) = request.model, best
    assert built and scores
    others = (trial for label, trial in tuning.scored.items() if label != recipe.label)
    choosing = tuning.trials.feeds[0].dataset
    same = choosing.samples == trials.feeds[0].dataset.samples
    kind = "held-out sample" if held_out and not request.goal.asks_more else "calibration sample"
    ranked = [
        best if same else tuning.trials.rescored(best),
        *sorted(others, key=lambda trial: merit(trial, request.goal), reverse=True),
    ]
    ranges = next(each for each in tuning.candidates if each.method == recipe.method)
    steps = tuning.steps or {x: {"step": x, "gain_db": gain} for x, gain in recipe.steps.items()}
    scored = trials.feeds[0].dataset
    few = [
        Feed(x, data.chunk(data.samples)) for x, data in trials.on_fewer(_SAMPLES_FOR_DEPTH).feeds
    ]
    edits = trials.tuner.float_edits(recipe)
    costs = costs.with_rotations(trials.graph, edits.inputs)
    account = Account(
        model,
        request.output_name,
        scored.chunk(scored.samples),
        "held-out sample" if held_out else "calibration sample",
        given.samples,
        scores,
        size=size,
        float_size=stored_size(model),
        measure_speed=partial(float, speed),
        measure_tensors=partial(_rank_again, model, recipe.dtype, edits, built.content, few),
        steps=[{**row, "kept": step in recipe.steps} for step, row in steps.items()],
        exceptions=exception_rows(trials.graph, recipe, backend_for(model.format).WHY_PASSED_OVER),
        target_flags=target_flags(recipe, request.io),
    )
    return Quantization(
        replace(ranges, method=recipe.label),
        scores,
        {trial.recipe.label: trial.scores for trial in ranked if trial.scores},
        plural(len(choosing), "held-out sample" if held_out and same else kind),
        tuple(scored.samples),
        held_out,
        account.size,
        account.float_size,
        integer_weights=costs.weight_share(built.integer),
        integer_multiply_adds=costs.multiply_add_share(built.integer),
        io=_io_rows(trials.graph, recipe, built),
        exceptions=list(account.exceptions),
        steps=list(account.steps or ()),
        speed=speed,
        _account=account,
    )


def _rank_again(
    model: Model, dtype: str, edits: Edits, content: bytes, feeds: Sequence[Feed]
) -> list[Row]:
    """The tuned float model is made anew, so that no result has to hold it."""
    exact, _ = with_plain_weights(prepare(model, dtype), feeds)
    if edits.layers:
        exact = derived(exact.model, backend_for(model.format).edit(exact, edits))
    with open_scheduler("sync", 1) as where:
        rows = ranked_tensors(exact, derived(exact.model, content), feeds, where)
    # Preparing a model moves its operators, and a reader knows them by the keys of their own file.
    keys = {name: str(key) for key, name in prepared_names(model).items()}
    named = (
        {**row, "name": row["name"].removesuffix(EQUALISED)}
        for row in activations(rows, read_graph(exact))
    )
    return [{**row, "key": keys[row["name"]]} for row in named if row["name"] in keys]


def _io_rows(graph: Graph, recipe: Recipe, built: Built) -> list[Row]:
    return [
        {"side": side, "name": name, **built.grids[name]._asdict()}
        for side, names in (("input", graph.inputs), ("output", graph.outputs))
        for name in names
        if name in recipe.ends and recipe.ends[name].dtype != "float32"
    ]
