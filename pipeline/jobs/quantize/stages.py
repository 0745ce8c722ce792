"""The stages of `quantize`, in order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from calispan.pipeline.execution.kept import Kept
from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.jobs.quantize.advice import advise, check_orders
from calispan.pipeline.jobs.quantize.calibrating import (
    FEWEST_TO_HOLD_OUT,
    Calibrator,
    divide,
    some_to_score,
)
from calispan.pipeline.jobs.quantize.data_check import DataCheck, check_enough_samples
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
from calispan.tasks.core.recipe import SELECTION, Recipe
from calispan.tasks.core.runs import Runs
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.variety import distinct_samples
from calispan.tasks.diagnostics.suspects import Suspects
from calispan.tasks.formats import recipe_json
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.costs import Costs, measure_costs, open_shapes
from calispan.tasks.methods import METHODS, LeastError, Method, MinMax, statistics_for
from calispan.tasks.methods.candidates import make_candidates, method_for
from calispan.tasks.models.model import Loaded
from calispan.tasks.support.errors import (
    CalispanError,
    CheckFailedError,
    listing,
    log,
    plural,
    warn,
)
from calispan.tasks.support.memory import release_memory
from calispan.tasks.work.score import Criteria

# Building and scoring a model for every method is quick only while the model is small.
_SMALL_MODEL_BYTES = 16 * 2**20
_CLIPS_FROM_CONVOLUTIONS = 0.1
_SAMPLES_TO_STEER = 128


class Made(NamedTuple):
    result: Quantization
    content: bytes
    recipe: bytes
    tuned_float: list[bytes]


def make_model(
    request: Request,
    feeds: Sequence[Feed],
    judge: Criteria,
    stored: tuple[Recipe, str] | None,
    where: Scheduler,
    kept: Kept | None,
    progress: bool,
) -> Made:
    """`stored` is a recipe to follow, with its file's name."""
    model, followed = request.model, stored[0] if stored else None
    distinct = [feed.only(distinct_samples(feed.dataset, FEWEST_TO_HOLD_OUT)) for feed in feeds]
    enough = all(len(feed.dataset) == FEWEST_TO_HOLD_OUT for feed in distinct)
    hold_out = _holds_out(request, min((feed.dataset for feed in distinct), key=len), followed)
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
    scoring = scoring if enough else tuple(distinct)
    tunes = (
        bool(followed.steps.keys() - {SELECTION}) if followed else hold_out and not request.method
    )
    methods = [] if followed else _methods(request, prepared, graph, costs, tunes)

    integer_only = request.integer_only or bool(followed and followed.integer_only)
    tuner = Tuner(prepared, graph, None, integer_only, request.weight_bits, where, progress)
    final = Trials(model, prepared, graph, scoring, judge, where, tuner)
    final.check_preparation()
    _check_measure(request, final.on([some_to_score(feeds[0])]), len(feeds[0].dataset))
    recorded = None
    if methods or tunes:
        statistics = (
            *statistics_for(*(method.name for method in methods)),
            *(STATISTICS if tunes else ()),
        )
        calibrator = Calibrator(model, prepared, graph, where, progress, kept)
        recorded = calibrator.record(feeds, statistics, hold_out)
        tuner.runs = recorded.runs
    steering = (
        final.on([some_to_score(x, _SAMPLES_TO_STEER) for x in calibration]) if hold_out else final
    )
    mender = Mender(request, steering, final, costs, progress)
    if stored:
        recipe, ranges = given(*stored, request, prepared.model, graph)
        tuning = Tuning(request, final, [ranges], progress)
        (best,) = final.run([recipe], progress)
    else:
        assert recorded
        runs = recorded.runs
        known = {
            x: ends
            for x, ends in request.corrections.items()
            if x in (*graph.sources, *graph.makers)
        }
        # Beside a bar of the user's own, the held-out samples choose nothing.
        choosing = steering.on_fewer(len(scoring[0].dataset)) if request.goal.asks_more else final
        candidates = make_candidates(runs, graph, methods, known)
        tuning = Tuning(request, choosing, candidates, progress, thorough=_is_small(prepared))
        draft = partial(_draft, request, tuner, hold_out, tunes)
        check = DataCheck(final, feeds, draft)
        if request.keep_outliers:
            mender = replace(
                mender, final=final.on(list(map(_with_some, scoring, recorded.suspects)))
            )
        else:
            check.before_tuning(recorded.suspects)
        best = _chosen(tuning, mender, check, drafted(request, graph, runs, hold_out), tunes)
        if not enough and request.goal.sound:
            check_enough_samples(final, best, runs, draft)
    best = mender.accepted(best)
    assert best.built
    release_memory(prepared)
    check_orders(request, graph, best)
    advise(request, graph, best)
    files = (
        tuned_float_files(final, best.recipe, calibration, progress) if request.tuned_float else []
    )
    quantized = derived(model, best.built.content)
    if caveat := backend_for(model.format).deployment_caveat(quantized):
        log.info(caveat)
    speed = measure_speed(feeds[0].into(prepared), feeds[0].into(quantized), feeds[0].dataset)
    content = backend_for(model.format).with_defaults(best.built.content, model)
    result = summarise(
        request, tuning, mender.final, best, len(content), costs, speed, feeds[0].dataset, hold_out
    )
    return Made(result, content, recipe_json.encode(best.recipe, graph), files)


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
    enough, count = len(dataset) >= FEWEST_TO_HOLD_OUT, plural(len(dataset), "distinct sample")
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


def _check_measure(request: Request, trials: Trials, count: int) -> None:
    """Before the work, that --max-drop can tell a good model from a bad one."""
    goal = request.goal
    if goal.max_drop is None:
        return
    scores = trials.float_scores()
    if blind := goal.blind_spots(scores):
        raise CheckFailedError(
            f"{request.model.label}: {listing(blind)}. Check that the labels are in the order of "
            "the samples, which a loader that shuffles upsets, and check the preprocessing."
        )
    if scores.metric and scores.metric.is_binary and 0 < goal.max_drop * count < 1 - 1e-9:
        raise CheckFailedError(
            f"{plural(count, 'sample')} are too few to show a drop of {goal.max_drop:g}. "
            f"That takes at least {math.ceil(1 / goal.max_drop):,}."
        )


def _draft(request: Request, tuner: Tuner, hold_out: bool, tunes: bool, runs: Runs) -> Recipe:
    plain = drafted(request, tuner.graph, runs, hold_out)
    return selective(plain, tuner.selected) if tunes else plain


def _with_some(feed: Feed, suspects: Suspects) -> Feed:
    """A minority that is real must be scored too, even if chance held none of it out."""
    scored = set(feed.dataset.samples)
    groups = (x.tolist() for x in (suspects.wide, suspects.faint) if scored.isdisjoint(x))
    return feed.only(scored.union(*(group[:1] for group in groups)))


def _chosen(tuning: Tuning, mender: Mender, check: DataCheck, plain: Recipe, tunes: bool) -> Trial:
    draft = selective(plain, tuning.trials.tuner.selected) if tunes else plain
    chosen = tuning.best(draft, plain if tunes else None)
    check.after_tuning(chosen)
    best = mender.unruined(chosen)
    if best is not chosen and tunes:
        # Ranges and steps were chosen with the fault in them, which can hide their differences.
        before, repaired = (dict(tuning.scored), dict(tuning.steps)), tuning.trials.rescored(best)
        start, goal = draft if best.recipe.steps else plain, tuning.request.goal
        best = tuning.best(replace(start, operators=best.recipe.operators, ends=best.recipe.ends))
        if merit(best, goal) <= merit(repaired, goal):
            best, (tuning.scored, tuning.steps) = repaired, before
    if best is not chosen or tuning.trials is not mender.final:
        best = mender.final.rescored(best)
    return mender.confirmed(best)
