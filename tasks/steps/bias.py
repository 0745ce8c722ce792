"""Bias correction: rounding weights moves each output's mean, and the bias can move it back."""

from calispan.tasks.steps.protocol import Changes, Evidence, for_any_layer
from calispan.tasks.targets.recipe import Recipe

NAME, KEEPS_FUNCTION = "bias correction", False
NEEDS: tuple[str, ...] = ("gram",)


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    return for_any_layer(evidence, recipe, NAME)


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    return changes.with_rules(corrects_bias=True)
