"""From scored candidates to a model that meets the goal, or to the reason why there is none."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from calispan.pipeline.jobs.quantize.recipes import ASKED
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.search import Search, Unit, units_of
from calispan.pipeline.jobs.quantize.trials import Trial, Trials
from calispan.tasks.backends import backend_for
from calispan.tasks.core.costs import Costs
from calispan.tasks.core.errors import CalispanError, listing, log
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.graph import Graph, Kind
from calispan.tasks.core.recipe import FLOAT, Decision, Recipe
from calispan.tasks.passes.precisions import NO_SIGNAL

# A search that stops at the very bar has fitted the held-out samples, and misses it on others.
_MARGIN_DB, _REPAIR_MARGIN_DB = 1, 4


@dataclass(frozen=True)
class Mender:
    request: Request
    trials: Trials
    costs: Costs
    progress: bool

    def mended(self, trial: Trial) -> Trial:
        goal = self.request.goal
        if goal.unruined and (not trial.scores or trial.scores.ruined):
            trial = self._repaired(trial)
        if trial.scores and goal.asks_more and goal.shortfalls(trial.scores):
            trial = self._raised(trial)
        return trial

    def _repaired(self, trial: Trial) -> Trial:
        goal = Goal(unruined=True)
        log.info(f"Looking for the operators at fault, since {_problem(trial, goal)}.")
        found = self._repaired_to(goal, trial)
        safer = replace(goal, ruined_db=goal.ruined_db + _REPAIR_MARGIN_DB)
        if found is not trial and _barely_saved(trial, found, safer):
            with suppress(CalispanError):
                return self._repaired_to(safer, found)
        return found

    def _repaired_to(self, goal: Goal, trial: Trial) -> Trial:
        graph, problem = self.trials.graph, _problem(trial, goal)
        search = Search(self.trials, self.costs, goal, trial, FLOAT, self.progress)
        chosen, found = search.fewest(units_of(graph, trial.recipe, FLOAT, not self.request.io))
        if not search.meets(found):
            pinned = found.scores and self.request.io not in (None, FLOAT)
            advice = (
                f" --io {self.request.io} is too coarse for that. Use --io float32."
                if pinned
                else ""
            )
            raise self.refusal(
                f"even with every operator in float, {_problem(found, goal)}.{advice}"
            )
        if trial.recipe.integer_only:
            if not (self.request.goal.asks_more and trial.scores):
                flags = " ".join(f"--keep-int16 {shlex.quote(x)}" for x in _operators(chosen)[:5])
                remedy = f"Try {flags}, or leave" if flags and trial.scores else "Leave"
                raise self.refusal(
                    f"with --integer-only, {problem}. The cause is {_named(graph, chosen)}. "
                    f"{remedy} --integer-only out."
                )
            return trial  # The user's own bar allows 16 bits.
        if not self._enough_integer(found, asked=False):
            raise self.refusal(
                f"{problem}. The cause is {_named(graph, chosen)}, and with that in float no layer "
                "is left to quantize. --no-repair writes the model as it is."
            )
        return found

    def _raised(self, trial: Trial) -> Trial:
        goal = self.request.goal
        if goal.min_sqnr is not None:
            with suppress(CalispanError):
                return self._raised_to(replace(goal, min_sqnr=goal.min_sqnr + _MARGIN_DB), trial)
        return self._raised_to(goal, trial)

    def _raised_to(self, goal: Goal, trial: Trial) -> Trial:
        graph, recipe = self.trials.graph, trial.recipe
        to = "int16" if recipe.integer_only else FLOAT
        log.info(f"Looking for the layers that cost most, since {_problem(trial, goal)}.")
        search = Search(self.trials, self.costs, goal, trial, to, self.progress)
        units = units_of(graph, recipe, to, free_ends=False)
        _, found = search.fewest(units)
        if not search.meets(found):
            integer_ends = any(end.dtype != FLOAT for end in recipe.ends.values())
            advice = (
                " Or add --io float32, to keep the inputs and outputs exact."
                if integer_ends
                else ""
            )
            raise self.refusal(
                f"even with every operator in {to}, {_problem(found, goal)}. Ask for less.{advice}"
            )
        if not self._enough_integer(found, asked=False):
            found = self._with_one_layer(search, units) or found
        if not self._enough_integer(found, asked=False):
            raise self.refusal(
                f"{_problem(trial, goal)}, and that is reached only with no layer left in "
                f"{recipe.dtype}. Ask for less."
            )
        return found

    def _with_one_layer(self, search: Search, units: Sequence[Unit]) -> Trial | None:
        """Raising by harm for cost can use up every layer, where sparing the mildest would do."""
        layers = [unit for unit in units if self.costs.multiply_add_share(unit.operators)]
        mildest = search.mildest(layers)
        found = self.trials.one(search.raising([unit for unit in units if unit != mildest]))
        return found if search.meets(found) else None

    def accepted(self, trial: Trial) -> Trial:
        """With a recipe that says what was really done. Refuses what must not be written."""
        if not trial.scores or not trial.built:
            raise self.refusal(trial.failure)
        recipe, graph = trial.recipe, self.trials.graph
        backend = backend_for(self.request.model.format)
        passed_over = [
            x
            for x in recipe.operators
            if recipe.precision(x) != FLOAT and x not in trial.built.integer
        ]
        recipe = recipe.deciding(Decision(FLOAT, backend.WHY_PASSED_OVER), passed_over)
        trial = trial._replace(recipe=recipe)
        if recipe.integer_only:
            rounding = Decision(FLOAT, "its integer kernel takes and gives floats")
            self._check_integer_only(
                recipe.deciding(rounding, trial.built.dynamic if trial.built else ())
            )
        if not self._enough_integer(trial, asked=True):
            raise self.refusal(f"nothing can be quantized. {_reasons(graph, recipe)}")
        assert trial.scores
        if shortfalls := self.request.goal.shortfalls(trial.scores):
            remedy = "Edit the recipe, or leave it out. --no-repair writes a ruined model as it is."
            raise self.refusal(f"{listing(shortfalls, 3)}. {remedy}")
        return trial

    def _check_integer_only(self, recipe: Recipe) -> None:
        graph, backend = self.trials.graph, backend_for(self.request.model.format)
        floats = {
            name: decision
            for name, decision in recipe.operators.items()
            if decision.dtype == FLOAT and backend.counts_as_float(graph.makers[name])
        }
        if floats:
            reasons = _reasons(graph, replace(recipe, operators=floats), every=True)
            raise self.refusal(f"it cannot be --integer-only. {reasons} Leave that flag out.")
        for name, end in recipe.ends.items():
            if end.dtype == FLOAT and end.why:
                raise self.refusal(f"it cannot be --integer-only, because of {name}: {end.why}.")

    def _enough_integer(self, trial: Trial, asked: bool) -> bool:
        """Some layer is integer, if there are any. With `asked`, the user may have raised all."""
        recipe, makers = trial.recipe, self.trials.graph.makers
        integer = trial.built.integer if trial.built else {}
        integer = {x: dtype for x, dtype in integer.items() if asked or dtype == recipe.dtype}
        layers = [name for name in self.costs.multiply_adds if name in recipe.operators]
        if any(
            makers[x].kind is Kind.LOOKUP and self.trials.graph.layer(makers[x]) for x in integer
        ):
            return True
        if not layers or (asked and any(recipe.operators[x].why == ASKED for x in layers)):
            return any(makers[name].computes for name in integer)
        return any(name in integer for name in layers)

    def refusal(self, reason: str) -> CalispanError:
        label = self.request.model.label
        return CalispanError(f"{label}: no working model came out, so none was written: {reason}")


def _barely_saved(before: Trial, after: Trial, safer: Goal) -> bool:
    """Whether a part that was ruined is now only just above the bar."""
    ruined = {part[:2] for part in before.scores.ruined} if before.scores else set()
    parts = after.scores.parts if after.scores else ()
    return any(part[:2] in ruined and part.sqnr_db < safer.ruined_db for part in parts)


def _problem(trial: Trial, goal: Goal) -> str:
    return listing(goal.shortfalls(trial.scores), 3) if trial.scores else trial.failure.rstrip(".")


def _operators(units: Iterable[Unit]) -> list[str]:
    return [name for unit in units for name in unit.operators]


def _named(graph: Graph, units: Sequence[Unit]) -> str:
    ends = (f"the type of {name}" for unit in units for name in unit.ends)
    return listing([*(graph.makers[name] for name in _operators(units)), *ends], 10)


def _reasons(graph: Graph, recipe: Recipe, every: bool = False) -> str:
    """Why operators stay in float, in sentences."""
    groups = defaultdict(list)
    for name, (dtype, why) in recipe.operators.items():
        if dtype == FLOAT and (every or why != NO_SIGNAL):
            groups[why or "the recipe says so"].append(graph.makers[name])
    sentences = (
        f"In float: {listing(operators)}, since {why}." for why, operators in groups.items()
    )
    return " ".join(sentences) or "No operator computes on its inputs."
