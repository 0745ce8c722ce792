"""List the operators of a quantized model that have more precision than the rest."""

from collections.abc import Mapping

from calispan.tasks.graph import LAYERS, Graph, Kind
from calispan.tasks.graph.costs import holds_matrix
from calispan.tasks.graph.edits import EQUALISED
from calispan.tasks.graph.lineage import Lineage
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.support.text_table import Row
from calispan.tasks.targets.recipe import Reason, Recipe

_USUAL = (Reason.NO_SIGNAL, Reason.NOT_SELECTED)
_NO_KERNEL = "the runtime has no fast dynamic kernel for it"
_FORMLESS = (Reason.NO_INTEGER_FORM, Reason.PASSED_OVER, Reason.UNENTERED)


def exception_rows(lineage: Lineage, recipe: Recipe, built: Mapping[str, str]) -> list[Row]:
    """By the names and types of the user's own operators.

    `built` has what the writer made of each, since a layer may have no dynamic kernel.
    """
    graph, rows = lineage.after, dict[str, Row]()
    for name, each in recipe.operators.items():
        operator = graph.makers[name]
        # Operators that only move values, and were never to be quantized, would be clutter.
        telling = each.reason not in _USUAL and (operator.computes or each.reason not in _FORMLESS)
        precision = built.get(name, each.scheme.name) if each.scheme.is_hybrid else each.scheme.name
        lacks_kernel = precision != each.scheme.name
        differs = each.scheme != recipe.target.scheme and each.reason is not Reason.FASTER
        # A table has no input to round, so its weights are all that can be integers.
        if (differs or (lacks_kernel and operator.kind is not Kind.LOOKUP)) and (
            telling or holds_matrix(graph, operator)
        ):
            why = each.why if differs and each.why else _NO_KERNEL * lacks_kernel
            decided = {"precision": precision, "why": why}
            for own in lineage.forebears(name):
                rows.setdefault(own.name, {"name": own.name, "op_type": own.op_type, **decided})
    return list(rows.values())


def float_layer_rows(original: Graph, quantized: Graph) -> list[Row]:
    """What can be told without a recipe: the layers whose weights are still stored as floats."""
    why = "its weights are stored so; the recipe has the reason"
    return [
        {"name": op.name, "op_type": op.op_type, "precision": FLOAT.name, "why": why}
        for op in quantized.operators
        if op.kind in LAYERS
        and op.name.removesuffix(EQUALISED) in original.makers
        and (layer := quantized.layer(op))
        and quantized.floats({op.inputs[layer.weights]} & quantized.constants.keys())
    ]
