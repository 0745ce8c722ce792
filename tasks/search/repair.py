"""From a model that falls short to one that meets the goal, or to the reason why there is none."""

import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from calispan.tasks.core.goal import Goal
from calispan.tasks.core.scores import Scores
from calispan.tasks.graph import Graph
from calispan.tasks.schemes.scheme import FLOAT, Scheme
from calispan.tasks.search.acceptance import NoWorkingModelError, has_integer_layer
from calispan.tasks.search.evaluator import Evaluator, Trial, score_one
from calispan.tasks.search.mixed_precision import raise_cheapest, raise_fewest, raising
from calispan.tasks.search.sensitivity import Unit, units_of
from calispan.tasks.support.errors import listing, log, plural
from calispan.tasks.targets.recipe import Recipe

# A search that stops at the very bar has fitted its own samples, and misses it on others. So it
# aims some standard errors higher, and samples that it never saw must confirm the result.
_ERRORS_TO_PASS, _ERRORS_TO_PASS_OWN_BAR, _ERRORS_TO_AIM = 1, 2, 3
_REPAIR_MARGIN_DB, _STEP_DB, _TRIES = 4, 0.5, 3
_METRIC_STEP_DB, _EXACT_DB = 3, 120
HELD_OUT_SHARE = 4


class Trying(NamedTuple):
    """What a repair aims at, and with what."""

    goal: Goal
    steering: Evaluator
    """On the samples that steer a search."""
    final: Evaluator
    """On those that judge its result."""
    fixed_io: bool = False
    """Whether the user has set the types of the inputs and outputs."""


def unruined(trying: Trying, trial: Trial) -> Trial:
    """The trial itself, if no part is ruined."""
    goal, ruin = trying.goal, Goal(ruin_only=True)
    if not goal.sound or (trial.scores and not trial.scores.ruined):
        return trial
    if trial.scores and (not trial.recipe.target.allows_float or trial.meets(goal)):
        return trial
    start = score_one(trying.steering, trial.recipe)
    if start.scores and not start.scores.ruined:
        return trial  # These samples do not show the cause.
    log.info(f"Looking for the operators at fault, since {_problem(start, ruin)}.")
    with suppress(NoWorkingModelError):
        return _raised_to(trying, replace(ruin, extra_db=_REPAIR_MARGIN_DB), start, FLOAT)
    return trial if start.scores else _raised_to(trying, ruin, start, FLOAT)


def confirmed(trying: Trying, recipe: Recipe) -> Trial:
    """A model that meets the goal, scored on the final samples."""
    goal, trial = trying.goal, score_one(trying.final, recipe)
    if not goal.sound and not goal.asks_more:
        return trial
    sure = replace(goal, errors=_ERRORS_TO_PASS_OWN_BAR if goal.asks_more else _ERRORS_TO_PASS)
    if trial.meets(sure) and not goal.asks_more:
        return trial
    start = score_one(trying.steering, recipe)
    if trial.meets(sure) and start.meets(sure):
        return trial
    # Only a named target is known to have 16 bits.
    if recipe.target.has_float and not recipe.target.allows_float and not goal.asks_more:
        if trial.meets(goal):
            return trial
        raise _integer_only_refusal(trying, trial)
    problem = _problem(start if trial.meets(sure) else trial, sure)
    log.info(f"Looking for the layers that cost most, since {problem}.")
    first, *others = recipe.target.fallbacks or [recipe.target.scheme]
    try:
        return _searched(trying, sure, trial, start, first)
    except NoWorkingModelError:
        for to in others if goal.asks_more else ():
            with suppress(NoWorkingModelError):
                return _searched(trying, sure, trial, start, to)
        raise


def _searched(trying: Trying, sure: Goal, trial: Trial, start: Trial, to: Scheme) -> Trial:
    """`trial` and `start` are the same model, on the final samples and on the steering ones."""
    goal, spread = trying.goal, math.sqrt(max(1, trying.steering.samples / trying.final.samples))
    aim = replace(goal, errors=_ERRORS_TO_AIM * spread)
    found, steered, refusal = trial, start, None
    for _ in range(_TRIES):
        if steered.meets(aim):
            aim = _higher(aim, steered, found.slack(sure))
        if not math.isfinite(aim.extra_db):
            break
        try:
            steered = _raised_to(trying, aim, start, to)
        except NoWorkingModelError as error:
            if aim.errors == sure.errors:
                refusal = error
                break
            aim, steered = sure, start
            continue
        # A metric's margin takes many samples to show, and those that steered have shown it.
        found = score_one(trying.final, steered.recipe)
        if found.meets(goal) and found.meets(sure.without_metric()):
            return found
    # No search left a margin. That is no reason to refuse a model that is not poor.
    if not goal.asks_more:
        passing = [each for each in (found, trial) if each.meets(goal)]
        return (
            passing[0]
            if passing
            else _raised_to(trying._replace(steering=trying.final), goal, trial, to)
        )
    if not found.meets(goal):
        with suppress(NoWorkingModelError):
            found = score_one(trying.final, _raised_to(trying, goal, start, to).recipe)
    if found.meets(sure):
        return found
    if not found.scores or not found.meets(goal):
        raise refusal or NoWorkingModelError(
            f"on held-out samples, {_problem(found, goal)}. Ask for less."
        )
    count = trying.final.samples
    raise NoWorkingModelError(
        f"{plural(count, 'held-out sample')} are too few to tell whether it meets the bar: "
        f"{_problem(found, sure)}. That takes about {_needed(found.scores, sure, count):,} "
        "samples in all. Give more, or ask for less."
    )


def _raised_to(trying: Trying, goal: Goal, trial: Trial, to: Scheme) -> Trial:
    evaluator, recipe = trying.steering, trial.recipe
    graph, free_io = evaluator.graph, not trying.fixed_io and to == FLOAT and not goal.asks_more
    chosen, found, harms = raise_cheapest(evaluator, goal, trial, to, free_io)
    if not found.meets(goal):
        ends = tuple(name for name, each in recipe.io.items() if each.scheme != FLOAT)
        exact = raising(found.recipe, FLOAT, {}, [Unit(io=ends)])
        helps = ends and to == FLOAT and score_one(evaluator, exact).meets(goal)
        advice = " Add --io float32, which keeps the inputs and outputs exact." if helps else ""
        raise NoWorkingModelError(
            f"even with every operator in {to.name}, {_problem(found, goal)}.{advice}"
        )
    if not recipe.target.allows_float and to == FLOAT:
        ban = recipe.target.float_ban
        raise NoWorkingModelError(
            f"with {ban}, {_problem(trial, goal)}. The cause is {_named(graph, chosen)}. "
            f"Leave {ban} out."
        )
    if not has_integer_layer(evaluator, found) and not goal.ruin_only:
        # Raising by harm for cost can use up every layer, where sparing the mildest would do.
        units = units_of(graph, recipe, to, free_io)
        layers = [unit for unit in units if evaluator.costs.multiply_add_share(unit.operators)]
        mildest = min(layers, key=lambda unit: harms[unit].share, default=None)
        spared = score_one(
            evaluator, raising(recipe, to, harms, [x for x in units if x != mildest])
        )
        found = spared if spared.meets(goal) else found
    if not has_integer_layer(evaluator, found):
        remedy = "Ask for less." if goal.asks_more else "--no-repair writes the model as it is."
        raise NoWorkingModelError(
            f"{_problem(trial, goal)}. The cause is {_named(graph, chosen)}, and with that in "
            f"{to.name} no layer is left to quantize in {recipe.target.scheme.name}. {remedy}"
        )
    return found


def _integer_only_refusal(trying: Trying, trial: Trial) -> NoWorkingModelError:
    """With only such advice as has been tried."""
    goal, graph, cause, remedies = trying.goal, trying.final.graph, "", []
    for to in (*trial.recipe.target.fallbacks, FLOAT):
        units = units_of(graph, trial.recipe, to, to == FLOAT and not trying.fixed_io)
        chosen, found, _ = raise_fewest(trying.final, goal, trial, to, units)
        if chosen and found.meets(goal) and has_integer_layer(trying.final, found):
            cause = cause or f" The cause is {_named(graph, chosen)}."
            flags = (f"--keep-int16 {shlex.quote(x)}" for unit in chosen for x in unit.operators)
            remedies.append("leave --integer-only out" if to == FLOAT else f"add {' '.join(flags)}")
    advice = f" It works if you {', or '.join(remedies)}." if remedies else ""
    return NoWorkingModelError(f"with --integer-only, {_problem(trial, goal)}.{cause}{advice}")


def _higher(aim: Goal, steered: Trial, slack: float) -> Goal:
    """The other samples fared worse than those that steered, and had only `slack` to spare."""
    if slack < 0 or not steered.scores:
        return replace(aim, extra_db=aim.extra_db + steered.slack(aim) - slack + _STEP_DB)
    # It is the metric that missed. That moves in coarse steps, so ask for less noise instead.
    return replace(aim, min_sqnr=min((steered.scores.sqnr_db or 0) + _METRIC_STEP_DB, _EXACT_DB))


def _needed(scores: Scores, sure: Goal, held_out: int) -> int:
    """A standard error shrinks with the root of the number of samples."""
    times = [
        sure.errors * part.error_db / max(part.sqnr_db - sure.bar(part), 0.1)
        for part in scores.parts
    ]
    if scores.metric and sure.metric_flag:
        room = max(
            sure.allowed_drop(scores.metric) - scores.metric.drop, scores.metric.error / 4, 1e-9
        )
        times.append(scores.metric.error / room)
    return 100 * math.ceil(HELD_OUT_SHARE * held_out * max(times) ** 2 / 100)


def _problem(trial: Trial, goal: Goal) -> str:
    return listing(goal.shortfalls(trial.scores), 3) if trial.scores else trial.failure.rstrip(".")


def _named(graph: Graph, units: Sequence[Unit]) -> str:
    ends = (f"the type of {name}" for unit in units for name in unit.io)
    return listing([*(graph.makers[name] for unit in units for name in unit.operators), *ends], 10)
