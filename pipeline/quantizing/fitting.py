"""Fit the finished model to its target: what the checker rejects goes to float, or is refused."""

from collections.abc import Callable

from calispan.pipeline.measuring.checking import checked
from calispan.pipeline.quantizing.evaluator import RuntimeEvaluator
from calispan.tasks.checkers.verdict import Fault, Verdict
from calispan.tasks.graph import Graph
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.search.acceptance import NoWorkingModelError
from calispan.tasks.search.evaluator import Trial
from calispan.tasks.support.errors import listing
from calispan.tasks.targets.recipe import Decision, Reason, Recipe
from calispan.tasks.work.build import Built

_ROUNDS = 4


def fitted(
    final: RuntimeEvaluator, best: Trial, accept: Callable[[Trial], Trial], may_change: bool
) -> tuple[Trial, Built, Verdict]:
    """`accept` is the last check of a trial's scores."""
    target, feed, graph = best.recipe.target, final.feeds[0], final.graph
    reference = feed.into(final.reference)
    tries = 0
    while True:
        tries += 1
        (built,), recipe = final.builder.build([best.recipe]), best.recipe
        best = accept(best)
        assert isinstance(built, Built)
        parts = final.parts[reference.model.entry]
        verdict = checked(target, reference, feed.into(built.files), feed.dataset, parts)
        if not (faults := [_with_own_name(fault, graph) for fault in verdict.faults]):
            return best, built, verdict
        # A conversion is only there for its neighbours' sake, so they are judged first.
        faults = [x for x in faults if "QUANTIZE" not in x.op_type.upper()] or faults
        hopeless = [fault for fault in faults if fault.name not in recipe.integer]
        if hopeless or not (tries < _ROUNDS and may_change and target.allows_float):
            named = listing(dict.fromkeys(hopeless or faults), 3)
            raise NoWorkingModelError(
                f"{verdict.by or target.name} rejects it: {named}. "
                "Export the model without that, or choose another --target."
            )
        (best,) = final.score(_in_float(recipe, faults, verdict.by or target.name))


def _in_float(recipe: Recipe, faults: list[Fault], judge: str) -> Recipe:
    for fault in faults:
        why = f"{judge} rejects its integer form: {fault.why}"
        recipe = recipe.deciding(Decision(FLOAT, Reason.LACKING, why), [fault.name])
    return recipe


def _with_own_name(fault: Fault, graph: Graph) -> Fault:
    """A writer names the tensors that it adds after those that were there."""
    starts = (fault.name[:length] for length in range(len(fault.name), 0, -1))
    maker = next((graph.makers[name] for name in starts if name in graph.makers), None)
    return fault._replace(name=maker.name) if maker else fault
