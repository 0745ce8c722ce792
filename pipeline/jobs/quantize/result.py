"""Quantization: what `quantize` made, and how good it is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.trials import Trial, merit
from calispan.pipeline.jobs.quantize.tuning import Tuning
from calispan.tasks.backends import backend_for
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.costs import Costs
from calispan.tasks.core.graph import Graph
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.core.scores import Scores
from calispan.tasks.core.text_table import Row, html_table, text_table
from calispan.tasks.passes.precisions import NO_INTEGER_FORM, NO_SIGNAL
from calispan.tasks.passes.selection import LEFT_OUT


@dataclass(frozen=True, repr=False)
class Quantization:
    """What `quantize` chose, and the scores of every candidate that ran, best first."""

    ranges: Ranges
    candidates: Mapping[str, Scores]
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

    @property
    def method(self) -> str:
        return self.ranges.method

    @property
    def scores(self) -> Scores:
        return self.candidates[self.method]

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
    request: Request, tuning: Tuning, best: Trial, costs: Costs, held_out: bool, speed: float
) -> Quantization:
    model, graph, (recipe, built, *_) = request.model, tuning.trials.graph, best
    assert built
    others = (trial for label, trial in tuning.scored.items() if label != recipe.label)
    ranked = [best, *sorted(others, key=lambda trial: merit(trial, request.goal), reverse=True)]
    ranges = next(each for each in tuning.candidates if each.method == recipe.method)
    steps = tuning.steps or {x: {"step": x, "gain_db": gain} for x, gain in recipe.steps.items()}
    return Quantization(
        replace(ranges, method=recipe.label),
        {trial.recipe.label: trial.scores for trial in ranked if trial.scores},
        tuple(tuning.trials.feeds[0].dataset.samples),
        held_out,
        size=len(built.content),
        float_size=sum(path.stat().st_size for path in (model.path, *model.weight_files)),
        integer_weights=costs.weight_share(built.integer),
        integer_multiply_adds=costs.multiply_add_share(built.integer),
        io=_io_rows(graph, recipe, built),
        exceptions=_exception_rows(graph, recipe, backend_for(model.format).WHY_PASSED_OVER),
        steps=[{**row, "kept": step in recipe.steps} for step, row in steps.items()],
        speed=speed,
    )


def _io_rows(graph: Graph, recipe: Recipe, built: Built) -> list[Row]:
    return [
        {"side": side, "name": name, **built.grids[name]._asdict()}
        for side, names in (("input", graph.inputs), ("output", graph.outputs))
        for name in names
        if name in recipe.ends and recipe.ends[name].dtype != "float32"
    ]


def _exception_rows(graph: Graph, recipe: Recipe, passed_over: str) -> list[Row]:
    """Operators that only move values, and were never to be quantized, would be clutter."""
    return [
        {"name": name, "op_type": graph.makers[name].op_type, "precision": dtype, "why": why}
        for name, (dtype, why) in recipe.operators.items()
        if dtype != recipe.dtype
        and why not in (NO_SIGNAL, LEFT_OUT)
        and (graph.makers[name].computes or why not in (NO_INTEGER_FORM, passed_over))
    ]
