"""List the operators of a quantized model that have more precision than the rest."""

from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.edits import EQUALISED
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.support.text_table import Row
from calispan.tasks.targets.recipe import Reason, Recipe


def exception_rows(graph: Graph, recipe: Recipe) -> list[Row]:
    """Operators that only move values, and were never to be quantized, would be clutter."""
    usual, formless = (
        (Reason.NO_SIGNAL, Reason.NOT_SELECTED),
        (Reason.NO_INTEGER_FORM, Reason.PASSED_OVER),
    )
    return [
        {
            "name": name,
            "op_type": graph.makers[name].op_type,
            "precision": x.scheme.name,
            "why": x.why,
        }
        for name, x in recipe.operators.items()
        if x.scheme != recipe.target.scheme
        and x.reason not in usual
        and (graph.makers[name].computes or x.reason not in formless)
    ]


def float_layer_rows(original: Graph, quantized: Graph) -> list[Row]:
    """What can be told without a recipe: the layers whose weights are still stored as floats."""
    why = "its weights are stored so; the recipe has the reason"
    return [
        {"name": op.name, "op_type": op.op_type, "precision": FLOAT.name, "why": why}
        for op in quantized.operators
        if op.kind in (Kind.CONVOLUTION, Kind.PRODUCT, Kind.LOOKUP)
        and op.name.removesuffix(EQUALISED) in original.makers
        and (layer := quantized.layer(op))
        and quantized.floats({op.inputs[layer.weights]} & quantized.constants.keys())
    ]
