"""From scored candidates to a model that meets the goal, or to the reason why there is none."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from calispan.pipeline.jobs.quantize.calibrating import HELD_OUT_SHARE
from calispan.pipeline.jobs.quantize.recipes import ASKED
from calispan.pipeline.jobs.quantize.request import Request
from calispan.pipeline.jobs.quantize.search import Search, Unit, units_of
from calispan.pipeline.jobs.quantize.trials import Trial, Trials
from calispan.tasks.backends import backend_for
from calispan.tasks.core.goal import Goal
from calispan.tasks.core.recipe import FLOAT, Decision, Recipe
from calispan.tasks.core.scores import Scores
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.costs import Costs
from calispan.tasks.passes.precisions import NO_SIGNAL
from calispan.tasks.support.errors import CalispanError, CheckFailedError, listing, log, plural

# A search that stops at the very bar has fitted its own samples, and misses it on others. So it
# aims some standard errors higher, and samples that it never saw must confirm the result.
_ERRORS_TO_PASS, _ERRORS_TO_PASS_OWN_BAR, _ERRORS_TO_AIM = 1, 2, 3
_REPAIR_MARGIN_DB, _STEP_DB, _TRIES = 4, 0.5, 3
_METRIC_STEP_DB, _EXACT_DB = 3, 120


@dataclass(frozen=True)
class Mender:
    request: Request
    trials: Trials
    """On the samples that steer a search."""
    final: Trials
    """On those that judge its result."""
    costs: Costs
    progress: bool

    def unruined(self, trial: Trial) -> Trial:
        """The trial itself, if no part is ruined."""
        goal, ruin = self.request.goal, Goal(ruin_only=True)
        if not goal.sound or (trial.scores and not trial.scores.ruined):
            return trial
        if trial.scores and (trial.recipe.integer_only or not goal.shortfalls(trial.scores)):
            return trial
        start = self.trials.rescored(trial)
        if start.scores and not start.scores.ruined:
            return trial  # These samples do not show the cause.
        log.info(f"Looking for the operators at fault, since {_problem(start, ruin)}.")
        with suppress(CalispanError):
            return self._raised_to(replace(ruin, extra_db=_REPAIR_MARGIN_DB), start, FLOAT)
        return self._raised_to(ruin, start, FLOAT) if not start.scores else trial

    def confirmed(self, trial: Trial) -> Trial:
        """A model that meets the goal, scored on the final samples."""
        goal, to = self.request.goal, "int16" if trial.recipe.integer_only else FLOAT
        if not goal.sound and not goal.asks_more:
            return trial
        sure = replace(goal, errors=_ERRORS_TO_PASS_OWN_BAR if goal.asks_more else _ERRORS_TO_PASS)
        if _meets(trial, sure) and not goal.asks_more:
            return trial
        start = self.trials.rescored(trial)
        if _meets(trial, sure) and _meets(start, sure):
            return trial
        if trial.recipe.integer_only and not goal.asks_more:
            if _meets(trial, goal):
                return trial
            raise self._integer_only_refusal(trial)
        problem = _problem(_worse(trial, start, sure), sure)
        log.info(f"Looking for the layers that cost most, since {problem}.")
        counts = [len(each.feeds[0].dataset) for each in (self.trials, self.final)]
        aim = replace(goal, errors=_ERRORS_TO_AIM * math.sqrt(max(1, counts[0] / counts[1])))
        found, steered, refusal = trial, start, None
        for _ in range(_TRIES):
            if _meets(steered, aim):
                aim = _higher(aim, steered, _slack(found, sure))
            if not math.isfinite(aim.extra_db):
                break
            try:
                steered = self._raised_to(aim, start, to)
            except CalispanError as error:
                if aim.errors == sure.errors:
                    refusal = error
                    break
                aim, steered = sure, start
                continue
            # A metric's margin takes many samples to show, and those that steered have shown it.
            found = self.final.rescored(steered)
            if _meets(found, goal) and _meets(found, replace(sure, max_drop=None)):
                return found
        return self._last_resort(trial, found, sure, to, refusal)

    def _last_resort(
        self, trial: Trial, found: Trial, sure: Goal, to: str, refusal: CalispanError | None
    ) -> Trial:
        """No search left a margin. That is no reason to refuse a model that is not poor."""
        goal = self.request.goal
        if not goal.asks_more:
            if passing := [each for each in (found, trial) if _meets(each, goal)]:
                return passing[0]
            return replace(self, trials=self.final)._raised_to(goal, trial, to)
        if not _meets(found, goal):
            with suppress(CalispanError):
                found = self.final.rescored(self._raised_to(goal, self.trials.rescored(trial), to))
        if _meets(found, sure):
            return found
        if not found.scores or not _meets(found, goal):
            raise refusal or self.refusal(
                f"on held-out samples, {_problem(found, goal)}. Ask for less."
            )
        count = len(self.final.feeds[0].dataset)
        raise self.refusal(
            f"{plural(count, 'held-out sample')} are too few to tell whether it meets the bar: "
            f"{_problem(found, sure)}. That takes about {_needed(found.scores, sure, count):,} "
            "samples in all. Give more, or ask for less."
        )

    def _raised_to(self, goal: Goal, trial: Trial, to: str) -> Trial:
        graph, recipe = self.trials.graph, trial.recipe
        search = Search(self.trials, self.costs, goal, trial, to, self.progress)
        free_ends = not self.request.io and to == FLOAT and not goal.asks_more
        chosen, found = search.fewest(units := units_of(graph, recipe, to, free_ends))
        if not search.meets(found):
            ends = [name for name, end in recipe.ends.items() if end.dtype != FLOAT]
            exact = search.raising([*units, Unit(ends=tuple(ends))])
            helps = ends and to == FLOAT and search.meets(self.trials.one(exact))
            advice = " Add --io float32, which keeps the inputs and outputs exact." if helps else ""
            raise self.refusal(
                f"even with every operator in {to}, {_problem(found, goal)}.{advice}"
            )
        if recipe.integer_only and to == FLOAT:
            raise self.refusal(
                f"with --integer-only, {_problem(trial, goal)}. The cause is "
                f"{_named(graph, chosen)}. Leave --integer-only out."
            )
        if not self._enough_integer(found, asked=False) and not goal.ruin_only:
            found = self._with_one_layer(search, units) or found
        if not self._enough_integer(found, asked=False):
            remedy = "Ask for less." if goal.asks_more else "--no-repair writes the model as it is."
            raise self.refusal(
                f"{_problem(trial, goal)}. The cause is {_named(graph, chosen)}, and with that in "
                f"{to} no layer is left to quantize in {recipe.dtype}. {remedy}"
            )
        return found

    def _integer_only_refusal(self, trial: Trial) -> CalispanError:
        """With only such advice as has been tried."""
        goal, graph, cause, remedies = self.request.goal, self.trials.graph, "", []
        for to in ("int16", FLOAT):
            search = Search(self.final, self.costs, goal, trial, to, self.progress)
            units = units_of(graph, trial.recipe, to, to == FLOAT and not self.request.io)
            chosen, found = search.fewest(units)
            if chosen and search.meets(found) and self._enough_integer(found, asked=False):
                cause = cause or f" The cause is {_named(graph, chosen)}."
                flags = (f"--keep-int16 {shlex.quote(name)}" for name in _operators(chosen))
                remedies.append(
                    "leave --integer-only out" if to == FLOAT else f"add {' '.join(flags)}"
                )
        advice = f" It works if you {', or '.join(remedies)}." if remedies else ""
        return self.refusal(f"with --integer-only, {_problem(trial, goal)}.{cause}{advice}")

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
            if trial.built and trial.built.floats:
                raise self.refusal(
                    f"it cannot be --integer-only, since {listing(trial.built.floats)} would still "
                    "run on floats. Leave that flag out."
                )
        if not self._enough_integer(trial, asked=True):
            raise self.refusal(f"nothing can be quantized. {_reasons(graph, recipe)}")
        assert trial.scores
        goal = self.request.goal
        if (goal.sound or goal.asks_more) and (
            blind := replace(goal, max_drop=None).blind_spots(trial.scores)
        ):
            raise self.refusal(f"{listing(blind)}.")
        if shortfalls := goal.shortfalls(trial.scores):
            remedy = "Edit the recipe, or leave it out. --no-repair writes a poor model as it is."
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
        return CheckFailedError(
            f"{label}: no working model came out, so none was written: {reason}"
        )


def _meets(trial: Trial, goal: Goal) -> bool:
    return bool(trial.scores and not goal.shortfalls(trial.scores))


def _slack(trial: Trial, goal: Goal) -> float:
    return min(map(goal.slack, trial.scores.parts), default=0) if trial.scores else -math.inf


def _higher(aim: Goal, steered: Trial, slack: float) -> Goal:
    """The other samples fared worse than those that steered, and had only `slack` to spare."""
    if slack < 0 or not steered.scores:
        return replace(aim, extra_db=aim.extra_db + _slack(steered, aim) - slack + _STEP_DB)
    # It is the metric that missed. That moves in coarse steps, so ask for less noise instead.
    return replace(aim, min_sqnr=min((steered.scores.sqnr_db or 0) + _METRIC_STEP_DB, _EXACT_DB))


def _worse(first: Trial, second: Trial, goal: Goal) -> Trial:
    return second if _meets(first, goal) else first


def _needed(scores: Scores, sure: Goal, held_out: int) -> int:
    """A standard error shrinks with the root of the number of samples."""
    times = [
        sure.errors * part.error_db / max(part.sqnr_db - sure.bar(part), 0.1)
        for part in scores.parts
    ]
    if scores.metric and sure.max_drop is not None:
        room = max(sure.max_drop - scores.metric.drop, scores.metric.error / 4, 1e-9)
        times.append(scores.metric.error / room)
    return 100 * math.ceil(HELD_OUT_SHARE * held_out * max(times) ** 2 / 100)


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
