"""How `auto` chooses: ranges first, and then each step that measures better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from calispan.tasks.core.goal import Goal
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.methods import LeastError, MinMax
from calispan.tasks.search.draft import with_ranges
from calispan.tasks.search.evaluator import Evaluator, Trial
from calispan.tasks.steps import in_order
from calispan.tasks.steps.protocol import Evidence, Step
from calispan.tasks.support.errors import log
from calispan.tasks.targets.recipe import SELECTION, Recipe

# Steps cure much of what clipping does, and clipping costs more on unseen data than held-out
# samples show. So harsher methods are chosen only where they lead by this much.
_GENTLE_METHODS, _LEAD_DB = (MinMax.name, LeastError.name), 2
_NARROW_MISS_DB = 0.5


@dataclass
class Tuning:
    """One search, and its record."""

    evaluator: Evaluator
    evidence: Evidence
    goal: Goal
    candidates: Sequence[Ranges]
    steps: Sequence[Step] = ()
    tried: dict[str, Trial] = field(default_factory=dict)
    """Every model, by its label."""
    gains: dict[str, float | None] = field(default_factory=dict)
    """In decibels, for each step that was tried."""

    def score(self, *recipes: Recipe) -> list[Trial]:
        with self.evaluator.progress("Quantizing", len(recipes)) as advance:
            trials = self.evaluator.score(*recipes)
            advance(len(recipes))
        self.tried |= {trial.recipe.label: trial for trial in trials}
        return trials

    def better(self, first: Trial, *others: Trial) -> Trial:
        """The first, unless another does better."""
        return max((first, *others), key=lambda trial: trial.merit(self.goal))


def tune(tuning: Tuning, draft: Recipe, plain: Recipe | None = None) -> Trial:
    """The best model. Steps are tried if the draft has been through selection.

    `plain` is one more model to try, with no step at all.
    """
    graph, pinned = tuning.evaluator.graph, tuning.evidence.pinned
    recipes = [with_ranges(draft, ranges, graph, pinned) for ranges in tuning.candidates]
    trials = tuning.score(*filter(None, [plain]), *recipes)
    baseline, trials = trials[: bool(plain)], trials[bool(plain) :]
    if SELECTION in draft.steps:
        if baseline:
            tuning.gains[SELECTION] = _gain(baseline[0], trials[0])
        start = max(trials, key=partial(_promise, tuning.goal))
        trials += [_with_steps(tuning, start)] if start.scores else []
    best = tuning.better(max(trials, key=partial(_promise, tuning.goal)), *baseline)
    gains = {name: tuning.gains.get(name, gain) for name, gain in best.recipe.steps.items()}
    return best._replace(recipe=replace(best.recipe, steps=gains))


def _with_steps(tuning: Tuning, start: Trial) -> Trial:
    """The float function is checked once for all steps, and for each only if that fails."""
    best = _greedy(tuning, start, careful=False)
    if _must_be_checked(tuning, best) and not tuning.evaluator.keeps_function(best.recipe):
        return _greedy(tuning, start, careful=True)
    return best


def _greedy(tuning: Tuning, start: Trial, careful: bool) -> Trial:
    best, missed, thorough = start, [], tuning.evaluator.builds_quickly
    for step in tuning.steps:
        found = _with_step(tuning, best, step, careful)
        if found is best and step.KEEPS_FUNCTION and step.NAME in tuning.gains:
            missed.append((step, best))
        best = found
    # The noise of plainly rounded weights can hide what an earlier step gains.
    for step, then in missed:
        if then is not best and (thorough or (tuning.gains[step.NAME] or 0) > -_NARROW_MISS_DB):
            best = _with_step(tuning, best, step, careful)
    if thorough and best is not start:
        graph, method = tuning.evaluator.graph, best.recipe.method
        others = (x for x in tuning.candidates if _is_gentle(x.method) and x.method != method)
        trials = tuning.score(
            *(with_ranges(best.recipe, x, graph, tuning.evidence.pinned) for x in others)
        )
        other = tuning.better(best, *trials)
        best = other if not careful or tuning.evaluator.keeps_function(other.recipe) else best
    return best


def _with_step(tuning: Tuning, best: Trial, step: Step, careful: bool) -> Trial:
    proposed = step.NAME not in best.recipe.steps and step.propose(tuning.evidence, best.recipe)
    if not proposed:
        return best
    (trial,) = tuning.score(in_order(proposed))
    tuning.gains[step.NAME] = _gain(best, trial)
    if tuning.better(best, trial) is best:
        return best
    if careful and step.KEEPS_FUNCTION and not tuning.evaluator.keeps_function(trial.recipe):
        log.info(
            f"The step '{step.NAME}' is left out, since it changes what the float model gives."
        )
        return best
    return trial


def _must_be_checked(tuning: Tuning, trial: Trial) -> bool:
    return any(step.KEEPS_FUNCTION and step.NAME in trial.recipe.steps for step in tuning.steps)


def _gain(before: Trial, after: Trial) -> float | None:
    change = (
        after.scores.merit[0] - before.scores.merit[0]
        if before.scores and after.scores
        else math.nan
    )
    return round(change, 2) if math.isfinite(change) else None


def _promise(goal: Goal, trial: Trial) -> tuple[float, ...]:
    return trial.merit(goal, 0 if _is_gentle(trial.recipe.method) else _LEAD_DB)


def _is_gentle(method: str) -> bool:
    return method.partition(",")[0] in _GENTLE_METHODS
