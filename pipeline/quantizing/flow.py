"""One model's way through `quantize`: prepare, record, tune, repair and verify."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from calispan.pipeline.execution.schedulers import Scheduler
from calispan.pipeline.execution.work_store import WorkStore
from calispan.pipeline.measuring.timing import speed_and_fault
from calispan.pipeline.quantizing.advice import advise, check_orders
from calispan.pipeline.quantizing.builder import Builder
from calispan.pipeline.quantizing.calibrating import (
    FEWEST_TO_HOLD_OUT,
    Calibrator,
    divide,
    some_to_score,
)
from calispan.pipeline.quantizing.data_check import DataCheck
from calispan.pipeline.quantizing.evaluator import RuntimeEvaluator
from calispan.pipeline.quantizing.feeds import Feed, sampled
from calispan.pipeline.quantizing.few_samples import cross_validated
from calispan.pipeline.quantizing.fitting import fitted
from calispan.pipeline.quantizing.given_recipe import followed
from calispan.pipeline.quantizing.preparing import prepared_model
from calispan.pipeline.quantizing.request import Request, range_type
from calispan.pipeline.quantizing.result import Finished, Quantization, summarise
from calispan.pipeline.quantizing.trial_log import trial_log
from calispan.pipeline.quantizing.tuned_float import tuned_float_files
from calispan.tasks.backends import exported, stored_size, writer_for
from calispan.tasks.core.runs import Runs
from calispan.tasks.core.scores import Scores
from calispan.tasks.datasets.dataset import Dataset
from calispan.tasks.datasets.variety import distinct_samples
from calispan.tasks.diagnostics.suspects import Suspects
from calispan.tasks.formats import recipe_json
from calispan.tasks.graph import Kind
from calispan.tasks.graph.costs import measure_costs, open_shapes
from calispan.tasks.methods import METHODS, LeastError, Method, MinMax, statistics_for
from calispan.tasks.methods.candidates import make_candidates, method_for
from calispan.tasks.metrics.whole_set import SetMetric
from calispan.tasks.models.files import MOST_BYTES, Pieces
from calispan.tasks.search.acceptance import NoWorkingModelError, accepted
from calispan.tasks.search.draft import drafted
from calispan.tasks.search.evaluator import Trial, score_one
from calispan.tasks.search.orders import Orders
from calispan.tasks.search.repair import Trying, confirmed, unruined
from calispan.tasks.search.tuning import Tuning, tune
from calispan.tasks.steps import STEPS, selection, statistics_for_steps
from calispan.tasks.steps.protocol import Evidence
from calispan.tasks.support.errors import (
    CalispanError,
    CheckFailedError,
    listing,
    plural,
    warn,
)
from calispan.tasks.targets.recipe import Recipe
from calispan.tasks.work.score import Criteria

_CLIPS_FROM_CONVOLUTIONS = 0.1
_SAMPLES_TO_STEER = 128


class Place(NamedTuple):
    """Where a job does its work."""

    where: Scheduler
    scratch: Path
    kept: WorkStore | None
    progress: bool


class Split(NamedTuple):
    """The samples of each entry point, by their use."""

    calibration: Sequence[Feed]
    scoring: Sequence[Feed]
    held_out: bool
    enough: bool
    """Whether there are as many distinct ones as holding out needs."""


class Made(NamedTuple):
    result: Quantization
    files: dict[Path, Pieces]
    recipe: bytes


def make_model(
    request: Request,
    feeds: Sequence[Feed],
    criteria: Criteria,
    stored: tuple[Recipe, str] | None,
    place: Place,
) -> Made:
    """`stored` is a recipe to follow, with its file's name."""
    model, writer = request.model, writer_for(request.model.format)
    split = _split(request, feeds, stored and stored[0])
    # A cluster's workers share no disk with us, so a model travels whole if it can.
    scratch = (
        None if place.where.is_remote and stored_size(model) < MOST_BYTES // 2 else place.scratch
    )
    # A recipe names every tensor that it was made with, so it gets the very same graph again.
    kept = {*stored[0].ranges, *stored[0].operators} if stored else set(request.corrections)
    preparing = partial(prepared_model, model, request.target, kept)
    prepared, lineage, unsimplified, original, parts = preparing(feeds, scratch)
    graph, orders = lineage.after, request.orders(lineage)
    shapes = {name: x.shape for name, x in sampled(prepared, feeds, open_shapes(graph)).items()}
    evidence = Evidence(graph, request.target, pinned=orders.corrections)
    builder, costs = (
        Builder(prepared, evidence, place.where, place.progress),
        measure_costs(graph, shapes),
    )
    log_of_trials = trial_log(place.kept, model, criteria, split.held_out)
    final = RuntimeEvaluator(
        builder, original, parts, costs, split.scoring, criteria, log_of_trials, scratch
    )
    unquantized = final.on([some_to_score(feeds[0])]).float_scores
    check_measure(request, criteria, unquantized, len(feeds[0].dataset))
    calibrator = Calibrator(
        model, unsimplified, prepared, graph, place.where, place.progress, place.kept
    )
    if stored:
        recipe, ranges = followed(*stored, orders, prepared.model, graph)
        if statistics := statistics_for_steps(recipe.steps):
            evidence.runs = calibrator.record(feeds, statistics, split.held_out).runs
        tuning = Tuning(final, evidence, request.goal, [ranges])
        (best,) = tuning.score(recipe)
    else:
        tuning, final, best = _search(request, orders, feeds, split, calibrator, final)

    recipe = replace(best.recipe, held_out=split.held_out, model_digest=model.digest)
    # An earlier job's score is good enough to choose by, but not to vouch for the file.
    best = final.run([recipe])[0] if place.kept else best._replace(recipe=recipe)
    accept = partial(accepted, final, request.goal, counts_as_float=writer.counts_as_float)
    best, built, verdict = fitted(final, best, accept, may_change=not stored)
    check_orders(orders, graph, best)
    advise(request.goal, graph, best)
    files, first = exported(built.files, model, request.output), feeds[0]
    size = sum(len(piece) for pieces in files.values() for piece in pieces)
    assert best.scores
    speed, fault = speed_and_fault(
        first.into(prepared), first.into(built.files), first.dataset, best.scores, request.target
    )
    if fault and request.goal.sound:
        raise NoWorkingModelError(f"{fault}. Try --weight-bits 8 --block-size 32.")
    if request.tuned_float:
        files |= tuned_float_files(
            builder, best.recipe, split.calibration, model, request.tuned_float
        )
    finished = Finished(best, built.files, size, speed, verdict)
    result = summarise(
        request, preparing, lineage, tuning, final, finished, first.dataset, split.calibration
    )
    return Made(result, files, recipe_json.encode(best.recipe, graph))


def _search(
    request: Request,
    orders: Orders,
    feeds: Sequence[Feed],
    split: Split,
    calibrator: Calibrator,
    final: RuntimeEvaluator,
) -> tuple[Tuning, RuntimeEvaluator, Trial]:
    """The best model, with the record of the search and the evaluator that has confirmed it."""
    goal, graph, evidence = request.goal, final.graph, final.builder.evidence
    tunes = split.held_out and not request.method
    methods = _methods(request, final) if tunes else [request.method or MinMax()]
    statistics = (
        *statistics_for(*(x.name for x in methods)),
        *statistics_for_steps(None if tunes else ()),
    )
    runs, suspects = calibrator.record(feeds, statistics, split.held_out)
    evidence.runs, steering = runs, final
    if split.held_out:
        steering = final.on([some_to_score(feed, _SAMPLES_TO_STEER) for feed in split.calibration])
    known = {x: y for x, y in orders.corrections.items() if x in graph.sources or x in graph.makers}
    # Beside a bar of the user's own, the held-out samples choose nothing.
    choosing = steering.on_fewer(final.samples) if goal.asks_more else final
    # Where no activation is rounded, there is none to even out.
    steps = [x for x in STEPS if request.target.scheme.activations or not x.KEEPS_FUNCTION]
    tuning = Tuning(choosing, evidence, goal, make_candidates(runs, graph, methods, known), steps)

    def plain(runs: Runs) -> Recipe:
        return drafted(
            graph, runs, request.target, orders, writer_for(request.model.format).quantizes
        )

    def selected(recipe: Recipe) -> Recipe:
        return (tunes and selection.propose(evidence, recipe)) or recipe

    check = DataCheck(final, feeds, lambda runs: selected(plain(runs)))
    if request.keep_outliers:
        final = final.on(list(map(_with_some, split.scoring, suspects)))
    else:
        check.before_tuning(suspects)
    first = plain(runs)
    best = tune(tuning, selected(first), first if tunes else None)
    check.after_tuning(best)
    if not final.builds_quickly and goal.min_sqnr is not None and not goal.metric_flag:
        steering = choosing  # Its margin is that of the held-out samples, however many steer.
    trying = Trying(goal, steering, final, fixed_io=bool(request.io))
    if (repaired := unruined(trying, best)) is not best:
        draft = selected(first) if repaired.recipe.steps else first
        best = _tuned_again(tuning, draft, repaired.recipe) if tunes else repaired
    best = confirmed(trying, best.recipe)
    if not split.enough and goal.sound:
        best = cross_validated(final, best, runs, check.draft)
    return tuning, final, best


def _tuned_again(tuning: Tuning, draft: Recipe, repaired: Recipe) -> Trial:
    """Ranges and steps were chosen with the fault in them, which can hide their differences."""
    record, before = (dict(tuning.tried), dict(tuning.gains)), score_one(tuning.evaluator, repaired)
    best = tuning.better(
        before, tune(tuning, replace(draft, operators=repaired.operators, io=repaired.io))
    )
    if best is before:
        tuning.tried, tuning.gains = record
    return best


def _split(request: Request, feeds: Sequence[Feed], stored: Recipe | None) -> Split:
    distinct = [feed.only(distinct_samples(feed.dataset, FEWEST_TO_HOLD_OUT)) for feed in feeds]
    fewest = min((feed.dataset for feed in distinct), key=len)
    held_out, enough = holds_out(request, fewest, stored), len(fewest) == FEWEST_TO_HOLD_OUT
    pairs = (divide(feed) if held_out else (feed, some_to_score(feed)) for feed in feeds)
    calibration, scoring = zip(*pairs, strict=True)
    return Split(calibration, scoring if enough else distinct, held_out, enough)


def _methods(request: Request, evaluator: RuntimeEvaluator) -> list[Method]:
    """In a large model, smoothing sets the products' ranges, so only convolutions are clipped."""
    graph, target = evaluator.graph, request.target.tuned()
    hybrids = (
        target.faster_hybrids(graph, target.selected(graph)) if target.dynamic_products else {}
    )
    needs_no_range = hybrids and hybrids.keys() >= evaluator.builder.evidence.layers.keys()
    names = [MinMax.name] if target.scheme.is_hybrid or needs_no_range else list(METHODS)
    if names[1:] and not evaluator.builds_quickly:
        convolutions = {
            op.name for op in graph.operators if op.kind is Kind.CONVOLUTION
        } - hybrids.keys()
        share = evaluator.costs.multiply_add_share(convolutions) or 0
        clips = not request.target.allows_float or share > _CLIPS_FROM_CONVOLUTIONS
        names = [MinMax.name, *([LeastError.name] if clips else [])]
    return [method_for(name, range_type(request.target), {}) for name in names]


def holds_out(request: Request, dataset: Dataset, stored: Recipe | None) -> bool:
    enough, count = len(dataset) >= FEWEST_TO_HOLD_OUT, plural(len(dataset), "distinct sample")
    if request.goal.asks_more and not enough:
        raise CalispanError(
            f"{dataset.source.label}: has {count}, but a bar such as --min-sqnr is judged on "
            f"held-out ones, and needs at least {FEWEST_TO_HOLD_OUT}. Give more samples."
        )
    if stored:
        return enough and stored.held_out
    if not request.method and not enough:
        warn(
            f"With {count}, none can be held out to choose a method, so minmax is used. "
            f"auto needs {FEWEST_TO_HOLD_OUT}."
        )
    return enough and (request.goal.asks_more or not request.method)


def check_measure(
    request: Request, criteria: Criteria, float_scores: Callable[[], Scores], count: int
) -> None:
    """Before the work, that the metric can be taken, and can tell a good model from a bad one."""
    goal = request.goal
    if not goal.metric_flag and not isinstance(criteria.metric, SetMetric):
        return
    scores = float_scores()
    if not (goal.metric_flag and (metric := scores.metric)):
        return
    if blind := goal.blind_spots(scores):
        raise CheckFailedError(
            f"{request.model.label}: {listing(blind)}. Check that the labels are in the order of "
            "the samples, which a loader that shuffles upsets, and check the preprocessing."
        )
    if goal.allowed_drop(metric) < 0:
        raise CheckFailedError(
            f"{request.model.label}: its own {metric.name} is {metric.float_model:.4g}, which "
            f"misses --min-metric {goal.min_metric:g} before any quantizing. Ask for less, or "
            "give --max-drop."
        )
    if metric.is_binary and goal.max_drop and goal.max_drop * count < 1 - 1e-9:
        raise CheckFailedError(
            f"{plural(count, 'sample')} are too few to show a drop of {goal.max_drop:g}. "
            f"That takes at least {math.ceil(1 / goal.max_drop):,}."
        )


def _with_some(feed: Feed, suspects: Suspects) -> Feed:
    """A minority that is real must be scored too, even if chance held none of it out."""
    scored = set(feed.dataset.samples)
    groups = (x.tolist() for x in (suspects.wide, suspects.faint) if scored.isdisjoint(x))
    return feed.only(scored.union(*(group[:1] for group in groups)))
