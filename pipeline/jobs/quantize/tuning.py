"""How `auto` chooses: ranges first, and then each step that measures better on held-out samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from calispan.pipeline.jobs.quantize.recipes import with_ranges
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.trials import Trial, Trials, merit
from calispan.tasks.core.errors import log
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.ranges import Ranges
from calispan.tasks.core.recipe import (
    BIAS_CORRECTION,
    EQUALISING,
    ROUNDING,
    SELECTION,
    SMOOTHING,
    STEPS,
    Recipe,
)
from calispan.tasks.core.text_table import Row

# Float arithmetic in another order differs by far less than this, and int8 by far more.
_SAME_FUNCTION = Goal(unruined=True, min_sqnr=60)


@dataclass
class Tuning:
    request: Request
    trials: Trials
    candidates: Sequence[Ranges]
    progress: bool
    scored: dict[str, Trial] = field(default_factory=dict)
    """Every whole model that was tried, by its label, without its bytes."""
    steps: dict[str, Row] = field(default_factory=dict)
    """What each step that was tried gained."""

    def best(self, draft: Recipe, plain: Recipe | None = None) -> Trial:
        """`plain` is one more model to try, with no step at all."""
        graph, pinned = self.trials.graph, self.request.corrections
        recipes = [with_ranges(draft, ranges, graph, pinned) for ranges in self.candidates]
        best = baseline = None
        for trial in self._noted(
            self.trials.run([*([plain] if plain else []), *recipes], self.progress)
        ):
            if trial.recipe is plain:
                baseline = trial
            elif not best or self._better(trial, best):
                best = trial
        assert best
        if SELECTION in draft.steps:
            first = self.scored[recipes[0].label]
            gain = (
                self._note_step(SELECTION, baseline, first) if baseline else draft.steps[SELECTION]
            )
            best = best._replace(recipe=replace(best.recipe, steps={SELECTION: gain}))
            if best.scores:  # Rounding takes long, so it waits until the others are settled.
                best = self._stepped(self._stepped(best, STEPS[1:-1]), [ROUNDING])
        return baseline if baseline and self._better(baseline, best) else best

    def _stepped(self, best: Trial, steps: Sequence[str]) -> Trial:
        """Each step is built on those before it, as if they were kept, to share a round."""
        planned, recipe = {}, best.recipe
        for step in steps:
            if stepped := self.trials.tuner.with_step(recipe, step, self.request.corrections):
                planned[step] = recipe = stepped
        trials = self._noted(self.trials.run(list(planned.values()), self.progress))
        for step, trial in zip(planned, trials, strict=True):
            self._note_step(step, best, trial)
            if not self._better(trial, best) or not self._keeps_function(step, trial.recipe):
                if step == BIAS_CORRECTION and SMOOTHING in planned:
                    continue  # Smoothing brings it back, so the next trial is the right one.
                return self._stepped(best, steps[steps.index(step) + 1 :])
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
        if step not in (SMOOTHING, EQUALISING):
            return True
        scores = self.trials.float_scores(recipe)
        if scores and not _SAME_FUNCTION.shortfalls(scores):
            return True
        log.info(f"The step '{step}' is left out, since it changes what the float model gives.")
        return False

    def _noted(self, trials: Iterator[Trial]) -> Iterator[Trial]:
        for trial in trials:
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
