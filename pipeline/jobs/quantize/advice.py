"""Warnings about a model that is written, but is not all that the user may take it for."""

import math
import shlex

from calispan.pipeline.jobs.quantize.feeds import ranked_tensors
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.trials import Trial, Trials
from calispan.tasks.backends import derived
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.edits import EQUALISED
from calispan.tasks.core.errors import listing, warn
from calispan.tasks.core.graph import Graph
from calispan.tasks.core.grid import grid_for
from calispan.tasks.core.recipe import FLOAT, Recipe
from calispan.tasks.core.scores import POOR_OUTPUT_DB

_SAMPLES_TO_RANK, _MOST_NAMED = 8, 3


def advise(request: Request, trials: Trials, trial: Trial) -> None:
    recipe, built, scores = trial.recipe, trial.built, trial.scores
    assert built and scores
    for name, end in recipe.ends.items():
        if end.dtype == FLOAT and end.why:
            side = "input" if name in trials.graph.inputs else "output"
            warn(f"The {side} {name} is float32, not {recipe.dtype}, since {end.why}.")
    for name, ends in request.corrections.items():
        if reason := _why_ignored(name, ends, trials.graph, recipe, built):
            warn(f"The range that was set for {name} has no effect, since {reason}.")
    if scores.ruined:
        warn(f"The model is written as it is, but it is ruined: {listing(scores.ruined, 3)}.")
    elif scores.poor and not request.goal.asks_more:
        poor = listing(scores.poor, _MOST_NAMED)
        warn(f"The model is poor: {poor}. {_remedy(trials, recipe, built)}")


def _why_ignored(
    name: str, ends: tuple[float, float], graph: Graph, recipe: Recipe, built: Built
) -> str:
    grid, maker = built.grids.get(name), graph.makers.get(name)
    if grid:
        wanted = grid_for(*ends, grid.dtype, graph.type_of(name).dtype)
        if (
            math.isclose(grid.scale, wanted.scale, rel_tol=1e-3)
            and abs(grid.zero_point - wanted.zero_point) <= 1
        ):
            return ""
        return f"{maker.op_type if maker else 'its reader'} fixes that range, or takes its input's"
    if name not in graph.sources and not maker:
        return "it holds weights, whose range follows from their values"
    if name in built.integer:
        return "the activation after it is fused into it. Set that one's range instead"
    return "it stays in float"


def _remedy(trials: Trials, recipe: Recipe, built: Built) -> str:
    """One pass names the likely culprits. Measuring each one's harm takes a build for each."""
    prepared, feeds = trials.tuned_float(recipe), trials.on_fewer(_SAMPLES_TO_RANK).feeds
    quantized = derived(prepared.model, built.content)
    rows = ranked_tensors(prepared, quantized, feeds, trials.where, centred=True)
    ranked = (row["name"].removesuffix(EQUALISED) for row in rows)
    names = [name for name in ranked if name in built.integer][:_MOST_NAMED]
    flag = "--keep-int16" if recipe.integer_only else "--keep-float"
    search = f"--min-sqnr {POOR_OUTPUT_DB + 5} finds the fewest layers to give more precision"
    if not names:
        return f"{search}."
    return (
        f"The most noise is added by {listing(trials.graph.makers[name] for name in names)}. "
        f"{search}, or try {flag} {shlex.quote(names[0])}."
    )
