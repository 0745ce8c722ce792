"""The last check of a model, before it is written."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from calispan.tasks.core.goal import Goal
from calispan.tasks.graph import Graph, Kind, Operator
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.search.evaluator import Evaluator, Trial
from calispan.tasks.support.errors import CheckFailedError, listing
from calispan.tasks.targets.recipe import Decision, Reason


class NoWorkingModelError(CheckFailedError):
    """Its message is the reason alone."""


def accepted(
    evaluator: Evaluator, goal: Goal, trial: Trial, counts_as_float: Callable[[Operator], bool]
) -> Trial:
    """The trial, with a recipe that says what was really done."""
    recipe, outcome, scores, failure = trial
    if not scores or not outcome:
        raise NoWorkingModelError(failure)
    passed_over = [x for x in recipe.operators if x in recipe.integer and x not in outcome.integer]
    recipe, graph = (
        recipe.deciding(Decision(FLOAT, Reason.PASSED_OVER), passed_over),
        evaluator.graph,
    )
    if not recipe.target.allows_float:
        hybrid = {*outcome.dynamic, *recipe.integer - recipe.static}
        decisions = recipe.deciding(Decision(FLOAT, Reason.DYNAMIC), sorted(hybrid)).operators
        floats = {
            x: y
            for x, y in decisions.items()
            if y.scheme == FLOAT and counts_as_float(graph.makers[x])
        }
        target = recipe.target
        demand = "--integer-only" if target.has_float else f"all integer for {target.float_ban}"
        remedy = "Leave that flag out." if target.has_float else "Export the model without that."
        if floats:
            raise NoWorkingModelError(f"it cannot be {demand}. {_reasons(graph, floats)} {remedy}")
        for name, each in recipe.io.items():
            if each.scheme == FLOAT and each.reason:
                raise NoWorkingModelError(f"it cannot be {demand}, because of {name}: {each.why}.")
        if outcome.floats:
            raise NoWorkingModelError(
                f"it cannot be {demand}, since {listing(outcome.floats)} would still run on "
                f"floats. {remedy}"
            )
    trial = trial._replace(recipe=recipe)
    if not has_integer_layer(evaluator, trial, or_as_asked=True):
        telling = {x: y for x, y in recipe.operators.items() if y.reason is not Reason.NO_SIGNAL}
        raise NoWorkingModelError(f"nothing can be quantized. {_reasons(graph, telling)}")
    if (goal.sound or goal.asks_more) and (blind := goal.without_metric().blind_spots(scores)):
        raise NoWorkingModelError(f"{listing(blind)}.")
    if shortfalls := goal.shortfalls(scores):
        remedy = "Edit the recipe, or leave it out. --no-repair writes a poor model as it is."
        raise NoWorkingModelError(f"{listing(shortfalls, 3)}. {remedy}")
    return trial


def has_integer_layer(evaluator: Evaluator, trial: Trial, or_as_asked: bool = False) -> bool:
    """Where there is no layer, or the user has named some, any integer operator will do."""
    graph, decisions = evaluator.graph, trial.recipe.operators
    # Integer weights alone are enough where no more was asked for, or more would be slower.
    stored = trial.recipe.target.scheme.is_hybrid or trial.recipe.target.prices
    names = (trial.outcome.integer if stored else trial.outcome.computing) if trial.outcome else ()
    integer = [graph.makers[name] for name in names]
    layers = evaluator.costs.multiply_adds.keys() & decisions.keys()
    if any(x.name in layers or (x.kind is Kind.LOOKUP and graph.layer(x)) for x in integer):
        return True
    asked = or_as_asked and any(decisions[name].reason is Reason.ASKED for name in layers)
    return (asked or not layers) and any(operator.computes for operator in integer)


def _reasons(graph: Graph, decisions: Mapping[str, Decision]) -> str:
    """Why operators stay in float, in sentences."""
    groups = defaultdict(list)
    for name, decision in decisions.items():
        if decision.scheme == FLOAT:
            groups[decision.why or "the recipe says so"].append(graph.makers[name])
    sentences = (f"In float: {listing(own)}, since {why}." for why, own in groups.items())
    return " ".join(sentences) or "No operator computes on its inputs."
