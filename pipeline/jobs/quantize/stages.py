"""The stages of `quantize`, in order."""

from collections.abc import Sequence
from dataclasses import replace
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
from calispan.pipeline.jobs.quantize.feeds import Feed, sampled
from calispan.pipeline.jobs.quantize.mending import Mender
from calispan.pipeline.jobs.quantize.preparing import with_plain_weights
from calispan.pipeline.jobs.quantize.recipes import check_patterns, drafted, given, selective
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.result import Quantization, summarise
from calispan.pipeline.jobs.quantize.trials import Trial, Trials, merit
from calispan.pipeline.jobs.quantize.tuned_float import tuned_float_files
from calispan.pipeline.jobs.quantize.tuner import STATISTICS, Tuner
from calispan.pipeline.jobs.quantize.tuning import Tuning
from calispan.pipeline.jobs.timing import measure_speed
from calispan.tasks.backends import backend_for, derived, prepare
from calispan.tasks.chunk.score import Judge
from calispan.tasks.core.costs import Costs, measure_costs, open_shapes
from calispan.tasks.core.errors import CalispanError, log, plural, warn
from calispan.tasks.core.graph import Graph, Kind
from calispan.tasks.core.memory import release_memory
from calispan.tasks.core.model import Loaded
from calispan.tasks.core.recipe import SELECTION, Recipe
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.formats import recipe_json
from calispan.tasks.methods import METHODS, LeastError, Method, MinMax, statistics_for
from calispan.tasks.methods.candidates import make_candidates, method_for

# Building and scoring a model for every method is quick only while the model is small.
_SMALL_MODEL_BYTES = 16 * 2**20
_CLIPS_FROM_CONVOLUTIONS = 0.1


class Made(NamedTuple):
    result: Quantization
    content: bytes
    recipe: bytes
    tuned_float: list[bytes]


def make_model(
    request: Request,
    feeds: Sequence[Feed],
    judge: Judge,
    stored: tuple[Recipe, str] | None,
    where: Scheduler,
    kept: Kept | None,
    progress: bool,
) -> Made:
    """`stored` is a recipe to follow, with its file's name."""
    model, followed = request.model, stored[0] if stored else None
    hold_out = _holds_out(request, min((feed.dataset for feed in feeds), key=len), followed)
    prepared, graph = with_plain_weights(prepare(model, request.dtype), feeds)
    release_memory(prepared)
    check_patterns(request, graph)
    costs = measure_costs(
        graph,
        {x: v.shape for x, v in sampled(prepared, feeds, open_shapes(graph)).items()},
    )
    calibration, scoring = zip(
        *(divide(x) if hold_out else (x, some_to_score(x)) for x in feeds), strict=True
    )
    tunes = (
        bool(followed.steps.keys() - {SELECTION}) if followed else hold_out and not request.method
    )
    methods = [] if followed else _methods(request, prepared, graph, costs, tunes)

    runs = None
    if methods or tunes:
        statistics = (
            *statistics_for(*(method.name for method in methods)),
            *(STATISTICS if tunes else ()),
        )
        runs = Calibrator(model, prepared, where, progress, kept).record(
            feeds, statistics, hold_out
        )
    integer_only = request.integer_only or bool(followed and followed.integer_only)
    tuner = Tuner(prepared, graph, runs, integer_only, request.weight_bits, where, progress)
    trials = Trials(prepared, graph, scoring, judge, where, tuner)
    mender = Mender(request, trials, costs, progress)

    if stored:
        recipe, ranges = given(*stored, request, prepared.model, graph)
        tuning = Tuning(request, trials, [ranges], progress)
        (best,) = trials.run([recipe], progress)
    else:
        assert runs
        known = {
            x: ends
            for x, ends in request.corrections.items()
            if x in (*graph.sources, *graph.makers)
        }
        candidates = make_candidates(runs, graph, methods, known)
        tuning = Tuning(request, trials, candidates, progress, thorough=_is_small(prepared))
        best = _chosen(tuning, mender, drafted(request, graph, runs, hold_out), tunes)
    best = mender.accepted(best)
    assert best.built
    release_memory(prepared)
    advise(request, trials, best)
    files = (
        tuned_float_files(trials, best.recipe, calibration, progress) if request.tuned_float else []
    )
    quantized = derived(model, best.built.content)
    if caveat := backend_for(model.format).deployment_caveat(quantized):
        log.info(caveat)
    speed = measure_speed(feeds[0].into(prepared), feeds[0].into(quantized), feeds[0].dataset)
    result = summarise(request, tuning, best, costs, speed, feeds[0].dataset, hold_out)
    return Made(result, best.built.content, recipe_json.encode(best.recipe, graph), files)


def _is_small(model: Loaded) -> bool:
    return len(model.content) <= _SMALL_MODEL_BYTES


def _methods(
    request: Request, prepared: Loaded, graph: Graph, costs: Costs, auto: bool
) -> list[Method]:
    """In a large model, smoothing sets the products' ranges, so only convolutions are clipped."""
    if not auto:
        return [request.method or MinMax()]
    names = list(METHODS)
    if not _is_small(prepared):
        convolutions = [op.name for op in graph.operators if op.kind is Kind.CONVOLUTION]
        clips = (
            request.integer_only
            or (costs.multiply_add_share(convolutions) or 0) > _CLIPS_FROM_CONVOLUTIONS
        )
        names = [MinMax.name, *([LeastError.name] if clips else [])]
    return [method_for(name, request.dtype, {}) for name in names]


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


def _chosen(tuning: Tuning, mender: Mender, plain: Recipe, tunes: bool) -> Trial:
    draft = selective(plain, tuning.trials.tuner.selected) if tunes else plain
    best = tuning.best(draft, plain if tunes else None)
    mended = mender.mended(best)
    if mended is best or not tunes:
        return mended
    # Ranges and steps were chosen with the fault in them, which can hide their differences.
    before = dict(tuning.scored), dict(tuning.steps)
    start = draft if mended.recipe.steps else plain
    again = tuning.best(replace(start, operators=mended.recipe.operators, ends=mended.recipe.ends))
    if merit(again, tuning.request.goal) > merit(mended, tuning.request.goal):
        return again
    tuning.scored, tuning.steps = before
    return mended
