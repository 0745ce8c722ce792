"""Selection: quantize only the operators that gain from it, in the form that suits the target."""

from collections.abc import Mapping
from dataclasses import replace

from calispan.tasks.graph import Graph
from calispan.tasks.graph.costs import holds_matrix
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.steps.protocol import Changes, Evidence
from calispan.tasks.targets.recipe import SELECTION, Bounds, Decision, Reason, Recipe

NAME, KEEPS_FUNCTION = SELECTION, False
NEEDS: tuple[str, ...] = ()
_SETTLED = (Reason.ASKED, Reason.UNENTERED, Reason.WHOLE, Reason.SLOW)


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    selected = recipe.target.selected(evidence.graph)
    graph, others = evidence.graph, []
    for name, own in recipe.operators.items():
        # An operator with weights keeps the true reason why they stay in float.
        explained = own.reason and holds_matrix(graph, graph.makers[name])
        if name not in selected and own.reason not in _SETTLED and not explained:
            others.append(name)
    recipe = recipe.deciding(Decision(FLOAT, Reason.NOT_SELECTED), others)
    recipe, hybrids = replace(recipe, target=recipe.target.tuned()), {}
    for name, scheme in recipe.target.faster_hybrids(graph, recipe.static).items():
        # A range that the user has set is only used by a static layer.
        if (
            not recipe.operators[name].reason
            and evidence.layers[name].source not in evidence.pinned
        ):
            hybrids[name] = Decision(scheme, Reason.FASTER if scheme.activations else Reason.SLOW)
    return replace(recipe, operators={**recipe.operators, **hybrids}).with_steps(NAME)


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    return changes  # Its decisions are in the recipe itself.


def rectified(ranges: Mapping[str, Bounds], graph: Graph) -> dict[str, Bounds]:
    """What only a ReLU reads needs no more than that ReLU's range, since the rest is cut off."""
    narrowed = dict(ranges)
    for operator in graph.operators:
        source = operator.inputs[0] if operator.op_type.upper() in ("RELU", "RELU6") else ""
        alone = source in graph.makers and len(graph.readers[source]) == 1
        if alone and source not in graph.outputs and {source, operator.name} <= ranges.keys():
            narrowed[source] = ranges[operator.name]
    return narrowed
