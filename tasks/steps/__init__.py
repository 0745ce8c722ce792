"""The steps that make a quantized model better, one module each, in the order they are tried."""

from collections.abc import Collection
from dataclasses import replace

from calispan.tasks.steps import bias, equalise, gptq, hadamard, selection, smoothquant
from calispan.tasks.steps.protocol import Changes, Evidence, Step
from calispan.tasks.targets.recipe import Recipe

STEPS: tuple[Step, ...] = (selection, bias, smoothquant, hadamard, equalise, gptq)


def statistics_for_steps(names: Collection[str] | None = None) -> tuple[str, ...]:
    """What must be recorded for the named steps, or for all."""
    chosen = (step for step in STEPS if names is None or step.NAME in names)
    return tuple(sorted({name for step in chosen for name in step.NEEDS}))


def in_order(recipe: Recipe) -> Recipe:
    names = (step.NAME for step in STEPS if step.NAME in recipe.steps)
    return replace(recipe, steps={name: recipe.steps[name] for name in names})


def changes_for(recipe: Recipe, evidence: Evidence) -> Changes:
    changes = Changes()
    for step in STEPS:
        if step.NAME in recipe.steps:
            changes = step.apply(evidence, recipe, changes)
    return changes
