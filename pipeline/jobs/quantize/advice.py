"""Check the finished model against what the user asked for, and say what they may not expect."""

import math
from dataclasses import replace

from calispan.pipeline.jobs.quantize.recipes import check_patterns
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.trials import Trial
from calispan.tasks.backends.protocol import Built
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.grid import grid_for
from calispan.tasks.core.recipe import FLOAT, Decision, Recipe
from calispan.tasks.graph import Graph
from calispan.tasks.support.errors import CalispanError, listing, warn


def check_orders(request: Request, graph: Graph, trial: Trial) -> None:
    recipe, built = trial.recipe, trial.built
    assert built
    for name, ends in request.corrections.items():
        if reason := _why_ignored(name, ends, graph, recipe, built):
            raise CalispanError(
                f"--set {name} would have no effect, since {reason}. Nothing was written. "
                "Leave that --set out."
            )
    for pattern in request.keep_int16:
        named, _ = check_patterns(replace(request, keep_int16=(pattern,), keep_float=()), graph)
        if not any(built.integer.get(name) == "int16" for name in named):
            why = recipe.operators.get(min(named), Decision(FLOAT)).why or "it is not quantized"
            raise CalispanError(
                f"--keep-int16 {pattern} would have no effect: that stays in float, since {why}. "
                "Nothing was written. Leave that flag out."
            )


def advise(request: Request, graph: Graph, trial: Trial) -> None:
    recipe, scores = trial.recipe, trial.scores
    assert scores
    for name, end in recipe.ends.items():
        if end.dtype == FLOAT and end.why:
            side = "input" if name in graph.inputs else "output"
            warn(f"The {side} {name} is float32, not {recipe.dtype}, since {end.why}.")
    if scores.ruined:
        warn(f"The model is written as it is, but it is ruined: {listing(scores.ruined, 3)}.")
    elif not request.goal.asks_more and (poor := Goal().shortfalls(scores)):
        warn(f"The model is written as it is, but it is poor: {listing(poor, 3)}.")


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
    why = recipe.operators.get(name, Decision(FLOAT)).why
    return f"it stays in float ({why})" if why else "it stays in float"
