"""How `auto` chooses: ranges first, and then each step that measures better on held-out samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from calispan.pipeline.jobs.quantize.recipes import with_ranges
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.trials import Trial, Trials, merit
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import (
    BIAS_CORRECTION,
    EQUALISING,
    ROTATION,
    ROUNDING,
    SELECTION,
    SMOOTHING,
    STEPS,
    Recipe,
)
from calispan.tasks.methods import LeastError, MinMax
from calispan.tasks.support.errors import log
from calispan.tasks.support.text_table import Row

# Steps cure much of what clipping does, and clipping costs more on unseen data than held-out
# samples show. So harsher methods are tuned only where they lead by this much, as with bad samples.
_GENTLE_METHODS, _LEAD_DB = (MinMax.name, LeastError.name), 2
_KEEPING_THE_FUNCTION = {SMOOTHING, ROTATION, EQUALISING}


@dataclass
class Tuning:
    request: Request
    trials: Trials
    candidates: Sequence[Ranges]
    progress: bool
    thorough: bool = False
    """Whether models are quick enough to build that choices are looked at again."""
    scored: dict[str, Trial] = field(default_factory=dict)
    """Every whole model that was tried, by its label, without its bytes."""
    steps: dict[str, Row] = field(default_factory=dict)
    """What each step that was tried gained."""

    def best(self, draft: Recipe, plain: Recipe | None = None) -> Trial:
        """`plain` is one more model to try, with no step at all."""
        graph, pinned = self.trials.graph, self.request.corrections
        recipes = [with_ranges(draft, ranges, graph, pinned) for ranges in self.candidates]
        best = start = baseline = None
        for trial in self._tried([*([plain] if plain else []), *recipes]):
            if trial.recipe is plain:
                baseline = trial
                continue
            best = trial if not best or self._better(trial, best) else best
            start = trial if not start or self._promise(trial) > self._promise(start) else start
        assert best and start
        if SELECTION in draft.steps:
            first = self.scored[recipes[0].label]
            gain = (
                self._note_step(SELECTION, baseline, first) if baseline else draft.steps[SELECTION]
            )
            best, start = (
                x._replace(recipe=replace(x.recipe, steps={SELECTION: gain})) for x in (best, start)
            )
            if start.scores and self._better(tuned := self._tuned(start), best):
                best = tuned
        return baseline if baseline and self._better(baseline, best) else best

    def _promise(self, trial: Trial) -> tuple[float, ...]:
        return merit(trial, self.request.goal, 0 if _is_gentle(trial.recipe.method) else _LEAD_DB)

    def _tuned(self, start: Trial) -> Trial:
        """Rounding takes long, so it waits until the other steps are settled."""
        best = self._stepped(self._stepped(start, STEPS[1:-1]), [ROUNDING])
        if ROUNDING in best.recipe.steps:
            # The noise of plainly rounded weights can hide what these two gain. Equalising even
            # adds to that noise, since it makes weights uneven.
            again = (ROTATION, EQUALISING) if self.thorough else (ROTATION,)
            best = self._stepped(best, [x for x in again if x not in best.recipe.steps])
        if not self.thorough or best is start:
            return best
        others = (
            with_ranges(best.recipe, ranges, self.trials.graph, self.request.corrections)
            for ranges in self.candidates
            if _is_gentle(ranges.method) and ranges.method != best.recipe.method
        )
        for trial in self._tried(list(others)):
            equalised = EQUALISING in trial.recipe.steps  # Its factors follow from the ranges.
            if self._better(trial, best) and (
                not equalised or self._keeps_function(EQUALISING, trial.recipe)
            ):
                best = trial
        return best

    def _stepped(self, best: Trial, steps: Sequence[str]) -> Trial:
        """The float function is checked once for all of them, and for each only if that fails."""
        found = self._measured(best, steps, careful=False)
        added = _KEEPING_THE_FUNCTION & (found.recipe.steps.keys() - best.recipe.steps.keys())
        if added and not self.trials.keeps_function(found.recipe):
            return self._measured(best, steps, careful=True)
        return found

    def _measured(self, best: Trial, steps: Sequence[str], careful: bool) -> Trial:
        """Each step is built on those before it, as if they were kept, to share a round."""
        planned, recipe = {}, best.recipe
        for step in steps:
            if stepped := self.trials.tuner.with_step(recipe, step, self.request.corrections):
                planned[step] = recipe = stepped
        trials = self._tried(list(planned.values()))
        for step, trial in zip(planned, trials, strict=True):
            self._note_step(step, best, trial)
            better = self._better(trial, best)
            if not better or (careful and not self._keeps_function(step, trial.recipe)):
                if step == BIAS_CORRECTION and planned.keys() & {SMOOTHING, ROTATION}:
                    continue  # Those bring it back, so the next trial is the right one.
                return self._measured(best, steps[steps.index(step) + 1 :], careful)
            gains = {
                x: self.steps[x]["gain_db"]
                for x in STEPS
                if x in trial.recipe.steps and x in self.steps
            }
            best = trial._replace(
                recipe=replace(trial.recipe, steps={**best.recipe.steps, **gains})
            )
        return best

    def _keeps_function(self, step: str, recipe: Recipe) -> bool:
        if step not in _KEEPING_THE_FUNCTION or self.trials.keeps_function(recipe):
            return True
        log.info(f"The step '{step}' is left out, since it changes what the float model gives.")
        return False

    def _tried(self, recipes: Sequence[Recipe]) -> Iterator[Trial]:
        for trial in self.trials.run(recipes, self.progress):
            self.scored[trial.recipe.label] = trial._replace(built=None)
            yield trial

    def _better(self, trial: Trial, other: Trial) -> bool:
        return merit(trial, self.request.goal) > merit(other, self.request.goal)

    def _note_step(self, step: str, before: Trial, after: Trial) -> float | None:
        gain = None
        if (
            before.scores
            and after.scores
            and math.isfinite(change := after.scores.merit[0] - before.scores.merit[0])
        ):
            gain = round(change, 2)
        self.steps[step] = {"step": step, "gain_db": gain}
        return gain


def _is_gentle(method: str) -> bool:
    return method.partition(",")[0] in _GENTLE_METHODS
