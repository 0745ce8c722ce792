"""A recipe from the user's file, checked against the model, and with the flags' changes made."""

from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import ROTATED, SMOOTHED
from calispan.tasks.models.model import Model
from calispan.tasks.search.orders import Orders
from calispan.tasks.steps import STEPS, in_order
from calispan.tasks.support.errors import CalispanError, listing
from calispan.tasks.targets.recipe import Recipe


def followed(
    recipe: Recipe, label: str, orders: Orders, prepared: Model, graph: Graph
) -> tuple[Recipe, Ranges]:
    for name in recipe.steps.keys() - (steps := [step.NAME for step in STEPS]):
        raise CalispanError(f"{label}: there is no step '{name}'; expected {listing(steps, 20)}.")
    known = {x + end for x in (*graph.sources, *graph.makers) for end in ("", SMOOTHED, ROTATED)}
    for name in {*recipe.ranges, *recipe.operators} - known:
        close = get_close_matches(name, list(graph.makers))
        hint = f"Did you mean {listing(close)}?" if close else "Remove it."
        raise CalispanError(f"{label}: {prepared.label} has no tensor '{name}'. {hint}")
    for name in recipe.operators:
        if name not in graph.makers or graph.makers[name].name != name:
            raise CalispanError(
                f"{label}: '{name}' cannot have a precision. Give that to an operator's first "
                "output, or give an input its type under io."
            )
    ends = graph.floats(graph.inputs + graph.outputs) if recipe.target.integer_io else ()
    for name in recipe.io.keys() - set(ends):
        raise CalispanError(
            f"{label}: '{name}' under io is no input or output whose type can change."
        )
    table = np.array(
        [recipe.ranges.get(t.name, (np.nan, np.nan)) for t in prepared.tensors], np.float32
    )
    ranges = Ranges(prepared.tensors, table[:, 0], table[:, 1], recipe.method)
    ranges = correct(ranges, {x: bounds for x, bounds in orders.corrections.items() if x in ranges})
    corrected = {prepared.tensors[column].name for column in ranges.corrected}
    recipe = replace(recipe, ranges={**recipe.ranges, **{name: ranges[name] for name in corrected}})
    return orders.applied(in_order(recipe), graph), ranges
