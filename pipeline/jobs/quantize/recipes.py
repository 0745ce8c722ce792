"""The recipes that `quantize` starts from: drafted from a recording, or read from a file."""

from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from calispan.pipeline.jobs.quantize.request import Request, prepared_names
from calispan.tasks.backends import backend_for
from calispan.tasks.core.ranges import Ranges, correct
from calispan.tasks.core.recipe import FLOAT, SELECTION, Decision, Recipe
from calispan.tasks.core.runs import Runs
from calispan.tasks.graph import Graph, Operator
from calispan.tasks.graph.edits import ROTATED, SMOOTHED
from calispan.tasks.graph.whole_numbers import exact_tensors
from calispan.tasks.methods import MinMax
from calispan.tasks.methods.estimate import estimate
from calispan.tasks.models.model import Model
from calispan.tasks.models.subgraphs import unentered_subgraphs
from calispan.tasks.passes.precisions import (
    UNENTERED,
    WHOLE,
    decide_ends,
    decide_operators,
    matching,
    range_table,
    unfit_tensors,
    whole_tensors,
)
from calispan.tasks.passes.selection import LEFT_OUT, rectified
from calispan.tasks.support.errors import CalispanError, listing

ASKED = "it was asked for"


def drafted(request: Request, graph: Graph, runs: Runs, held_out: bool) -> Recipe:
    """With the full ranges."""
    backend, whole = backend_for(request.model.format), estimate(runs, MinMax())
    whole = correct(whole, {x: ends for x, ends in request.corrections.items() if x in whole})
    ranges = range_table(whole, graph)
    unfit = (
        unfit_tensors(runs, whole) - ranges.keys()
        if request.integer_only
        else unfit_tensors(runs, whole)
    )

    missed = unentered_subgraphs(runs.tensors, runs.observed)
    exact = exact_tensors(graph, whole_tensors(runs, graph))

    def quantizes(operator: Operator) -> bool:
        forced = request.integer_only and backend.counts_as_float(operator)
        return forced or backend.quantizes(operator)

    recipe = Recipe(
        method=whole.method,
        dtype=request.dtype,
        weight_bits=request.weight_bits,
        ranges=ranges,
        operators=decide_operators(
            graph, request.dtype, quantizes, unfit, request.integer_only, missed, exact
        ),
        ends=decide_ends(graph, request.dtype, unfit, missed, exact)
        if backend.INTEGER_ENDS
        else {},
        integer_only=request.integer_only,
        held_out=held_out,
        model_digest=request.model.digest,
    )
    return _as_asked(recipe, request, graph)


def selective(recipe: Recipe, selected: Collection[str]) -> Recipe:
    """With only the selected operators quantized, beside any that the user named."""
    left_out = (
        x
        for x, (_, why) in recipe.operators.items()
        if x not in selected and why not in (ASKED, UNENTERED, WHOLE)
    )
    return replace(recipe.deciding(Decision(FLOAT, LEFT_OUT), left_out), steps={SELECTION: None})


def with_ranges(recipe: Recipe, ranges: Ranges, graph: Graph, pinned: Collection[str]) -> Recipe:
    """Where a method gives no usable range, as when percentiles cross, the full one stays."""
    table = {**recipe.ranges, **range_table(ranges, graph)}
    if SELECTION in recipe.steps:
        table = rectified(table, graph) | {name: table[name] for name in pinned if name in table}
    return replace(recipe, method=ranges.method, ranges=table)


def given(
    recipe: Recipe, label: str, request: Request, prepared: Model, graph: Graph
) -> tuple[Recipe, Ranges]:
    """A user's recipe, checked against the model, and with the flags' changes made to it."""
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
    ends = (
        graph.floats(graph.inputs + graph.outputs)
        if backend_for(prepared.format).INTEGER_ENDS
        else ()
    )
    for name in recipe.ends.keys() - set(ends):
        raise CalispanError(
            f"{label}: '{name}' under io is no input or output whose type can change."
        )
    table = np.array(
        [recipe.ranges.get(t.name, (np.nan, np.nan)) for t in prepared.tensors], np.float32
    )
    ranges = Ranges(prepared.tensors, table[:, 0], table[:, 1], recipe.method)
    ranges = correct(ranges, {x: ends for x, ends in request.corrections.items() if x in ranges})
    corrected = {prepared.tensors[column].name for column in ranges.corrected}
    recipe = replace(
        recipe,
        ranges={**recipe.ranges, **{name: ranges[name] for name in corrected}},
        integer_only=recipe.integer_only or request.integer_only,
    )
    return _as_asked(recipe, request, graph), ranges


def check_patterns(request: Request, graph: Graph) -> tuple[set[str], set[str]]:
    """The operators to keep in int16, and those to keep in float."""
    named = request.keep_int16 or request.keep_float
    keys = {str(key): name for key, name in prepared_names(request.model).items()} if named else {}
    return (
        matching(graph, request.keep_int16, keys, "--keep-int16"),
        matching(graph, request.keep_float, keys, "--keep-float"),
    )


def _as_asked(recipe: Recipe, request: Request, graph: Graph) -> Recipe:
    wider, floats = check_patterns(request, graph)
    # What must stay exact, or has no range, is not quantized for being named.
    recipe = recipe.deciding(
        Decision("int16", ASKED), (x for x in sorted(wider) if recipe.precision(x) != FLOAT)
    )
    recipe = recipe.deciding(Decision(FLOAT, ASKED), sorted(floats))
    if request.io:
        whole = [name for name, end in recipe.ends.items() if end.why == WHOLE]
        if whole and request.io != FLOAT:
            raise CalispanError(
                f"--io {request.io} cannot apply to {listing(whole)}: {WHOLE}. Leave --io out."
            )
        recipe = recipe.deciding(Decision(request.io), ends=recipe.ends)
    _check_ranges(recipe, graph)
    return recipe


def _check_ranges(recipe: Recipe, graph: Graph) -> None:
    quantized = (op for op in graph.operators if recipe.precision(op.name) != FLOAT)
    needed = {name for name, end in recipe.ends.items() if end.dtype != FLOAT}
    needed.update(name for op in quantized for name in graph.floats(op.inputs + op.outputs))
    needed &= {*graph.sources, *graph.makers}  # A recurrent cell's state has no range.
    if lacking := sorted(needed - recipe.ranges.keys() - graph.constants.keys()):
        raise CalispanError(
            f"There is no finite range for {listing(lacking)}, so that cannot be quantized. "
            "Give one with --set NAME=MIN,MAX, or leave it in float."
        )
