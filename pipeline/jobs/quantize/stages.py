"""The stages of `quantize`, in order."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from calispan.pipeline.execution.kept import Kept
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.jobs.quantize.advice import advise
from calispan.pipeline.jobs.quantize.calibrating import (
    FEWEST_TO_HOLD_OUT,
    Calibrator,
    divide,
    some_to_score,
)
from calispan.pipeline.jobs.quantize.mending import Mender, ranked
from calispan.pipeline.jobs.quantize.preparing import with_plain_weights
from calispan.pipeline.jobs.quantize.recipes import check_patterns, drafted, given, with_ranges
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.result import Quantization, exception_rows, io_rows
from calispan.pipeline.jobs.quantize.trials import Trial, Trials
from calispan.tasks.backends import backend_for, prepare
from calispan.tasks.chunk.running import sample_tensors
from calispan.tasks.chunk.score import Judge
from calispan.tasks.core.costs import measure_costs, open_shapes
from calispan.tasks.core.errors import CalispanError, log, plural, warn
from calispan.tasks.core.parts import output_parts
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import Recipe
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats import recipe_json
from calispan.tasks.methods import MinMax
from calispan.tasks.methods.candidates import make_candidates


class Made(NamedTuple):
    result: Quantization
    content: bytes
    recipe: bytes


def make_model(
    request: Request,
    dataset: Dataset,
    judge: Judge,
    stored: tuple[Recipe, str] | None,
    where: Scheduler,
    kept: Kept | None,
    progress: bool,
) -> Made:
    """`stored` is a recipe to follow, with its file's name."""
    model = request.model
    hold_out = _holds_out(request, dataset, stored[0] if stored else None)
    prepared, graph = with_plain_weights(prepare(model, request.dtype), dataset)
    check_patterns(request, graph)
    scoring = divide(dataset)[1] if hold_out else some_to_score(dataset)
    trials = Trials(
        prepared, prepared, graph, scoring, judge._replace(parts=output_parts(graph)), where
    )
    shapes = {x: v.shape for x, v in sample_tensors(prepared, dataset, open_shapes(graph)).items()}
    mender = Mender(request, trials, measure_costs(graph, shapes), progress)

    if stored:
        recipe, ranges = given(*stored, request, prepared.model, graph)
        candidates, found = [ranges], list(trials.run([recipe], progress))
    else:
        method = request.method or (None if hold_out else MinMax())
        calibrator = Calibrator(model, prepared, where, progress, kept)
        runs = calibrator.record(dataset, method.name if method else None, hold_out)
        corrections = {
            x: ends
            for x, ends in request.corrections.items()
            if x in graph.makers or x in graph.inputs
        }
        candidates = make_candidates(runs, graph, method, request.dtype, corrections)
        found = _best_first(mender, drafted(request, graph, runs, hold_out), candidates)

    best = mender.accepted(found[0])
    assert best.built
    for trial in found[1:]:
        if trial.failure:
            log.info(f"The candidate '{trial.recipe.method}' is dropped: {trial.failure}")
    advise(request, trials, best)
    result = Quantization(
        next(ranges for ranges in candidates if ranges.method == best.recipe.method),
        {trial.recipe.method: trial.scores for trial in found if trial.scores},
        tuple(scoring.samples),
        hold_out,
        size=len(best.built.content),
        float_size=sum(path.stat().st_size for path in (model.path, *model.weight_files)),
        integer_weights=mender.costs.weight_share(best.built.integer),
        integer_multiply_adds=mender.costs.multiply_add_share(best.built.integer),
        io=io_rows(graph, best.recipe, best.built),
        exceptions=exception_rows(graph, best.recipe, backend_for(model.format).WHY_PASSED_OVER),
    )
    return Made(result, best.built.content, recipe_json.encode(best.recipe, graph))


def _holds_out(request: Request, dataset: Dataset, stored: Recipe | None) -> bool:
    enough, count = len(dataset) >= FEWEST_TO_HOLD_OUT, plural(len(dataset), "sample")
    if request.goal.asks_more and not enough:
        raise CalispanError(
            f"{dataset.source.label}: has {count}, but --min-sqnr and --max-drop are judged on "
            f"held-out ones, and need at least {FEWEST_TO_HOLD_OUT}. Give more samples."
        )
    if stored:
        return enough and stored.held_out
    if not request.method and not enough:
        warn(
            f"With {count}, none can be held out to choose a method, so minmax is used. "
            f"auto needs {FEWEST_TO_HOLD_OUT}."
        )
    return enough and (request.goal.asks_more or not request.method)


def _best_first(mender: Mender, draft: Recipe, candidates: list[Ranges]) -> list[Trial]:
    trials, goal = mender.trials, mender.request.goal

    def tried(recipe: Recipe, candidates: Iterable[Ranges]) -> Iterator[Trial]:
        recipes = [
            with_ranges(replace(recipe, ranges=draft.ranges), x, trials.graph) for x in candidates
        ]
        return trials.run(recipes, mender.progress)

    found = ranked(tried(draft, candidates), goal)
    mended = mender.mended(found[0])
    if mended is found[0]:
        return found
    # The candidates were ranked with the fault in them, which can hide their differences.
    others = [ranges for ranges in candidates if ranges.method != mended.recipe.method]
    return ranked(chain([mended], tried(mended.recipe, others)), goal)
