"""Check the finished model against what the user asked for, and say what they may not expect."""

import math

from calispan.tasks.backends.protocol import Outcome
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.graph import Graph
from calispan.tasks.schemes.scheme import ACTIVATIONS, FLOAT
from calispan.tasks.search.evaluator import Trial
from calispan.tasks.search.orders import Orders
from calispan.tasks.support.errors import CalispanError, listing, log, warn
from calispan.tasks.support.processor import has_int8_products
from calispan.tasks.targets.recipe import Bounds, Decision, Recipe


def check_orders(orders: Orders, graph: Graph, trial: Trial) -> None:
    recipe, outcome = trial.recipe, trial.outcome
    assert outcome
    for name, bounds in orders.corrections.items():
        if reason := _why_ignored(name, bounds, graph, recipe, outcome):
            raise CalispanError(
                f"--set {name} would have no effect, since {reason}. Nothing was written. "
                "Leave that --set out."
            )
    for pattern, named in orders.wide.items():
        if recipe.target.wide.name not in map(outcome.integer.get, named):
            why = (
                recipe.operators.get(min(named, default=""), Decision(FLOAT)).why
                or "it is not quantized"
            )
            raise CalispanError(
                f"--keep-int16 {pattern} would have no effect: that stays in float, since {why}. "
                "Nothing was written. Leave that flag out."
            )


def advise(goal: Goal, graph: Graph, trial: Trial) -> None:
    recipe, scores = trial.recipe, trial.scores
    assert scores
    for name, each in recipe.io.items():
        if each.scheme == FLOAT and each.reason:
            side = "input" if name in graph.inputs else "output"
            warn(
                f"The {side} {name} is float32, not {recipe.target.scheme.name}, since {each.why}."
            )
    if recipe.target.prices and not recipe.target.scheme.activations and not has_int8_products():
        log.info(
            "No quantized form is faster than float here, since this processor lacks VNNI. So only "
            "the weights are integers. For a processor that has it, or for Arm, add --dtype int8."
        )
    warn_if_poor(goal, scores)


def warn_if_poor(goal: Goal, scores: Scores) -> None:
    if scores.ruined:
        warn(f"The model is written as it is, but it is ruined: {listing(scores.ruined, 3)}.")
    elif not goal.asks_more and (poor := Goal().shortfalls(scores)):
        warn(f"The model is written as it is, but it is poor: {listing(poor, 3)}.")


def _why_ignored(name: str, bounds: Bounds, graph: Graph, recipe: Recipe, outcome: Outcome) -> str:
    grid, maker = outcome.grids.get(name), graph.makers.get(name)
    if grid:
        wanted = ACTIVATIONS[grid.dtype].grid(*bounds, graph.type_of(name).dtype)
        if (
            math.isclose(grid.scale, wanted.scale, rel_tol=1e-3)
            and abs(grid.zero_point - wanted.zero_point) <= 1
        ):
            return ""
        return f"{maker.op_type if maker else 'its reader'} fixes that range, or takes its input's"
    if name not in graph.types:
        return "it was folded into its neighbour when the recipe was made"
    if name not in graph.sources and not maker:
        return "it holds weights, whose range follows from their values"
    if name in outcome.integer:
        return "the activation after it is fused into it. Set that one's range instead"
    why = recipe.operators.get(name, Decision(FLOAT)).why
    return f"it stays in float ({why})" if why else "it stays in float"
