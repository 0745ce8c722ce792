"""List the operators of a quantized model that have more precision than the rest."""

from calispan.tasks.core.recipe import FLOAT, Recipe
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.edits import EQUALISED
from calispan.tasks.passes.precisions import NO_INTEGER_FORM, NO_SIGNAL
from calispan.tasks.passes.selection import LEFT_OUT
from calispan.tasks.support.text_table import Row


def exception_rows(graph: Graph, recipe: Recipe, passed_over: str) -> list[Row]:
    """Operators that only move values, and were never to be quantized, would be clutter."""
    return [
        {"name": name, "op_type": graph.makers[name].op_type, "precision": dtype, "why": why}
        for name, (dtype, why) in recipe.operators.items()
        if dtype != recipe.dtype
        and why not in (NO_SIGNAL, LEFT_OUT)
        and (graph.makers[name].computes or why not in (NO_INTEGER_FORM, passed_over))
    ]


def float_layer_rows(original: Graph, quantized: Graph) -> list[Row]:
    """What can be told without a recipe: the layers whose weights are still stored as floats."""
    why = "its weights are stored so; the recipe has the reason"
    return [
        {"name": op.name, "op_type": op.op_type, "precision": FLOAT, "why": why}
        for op in quantized.operators
        if op.kind in (Kind.CONVOLUTION, Kind.PRODUCT, Kind.LOOKUP)
        and op.name.removesuffix(EQUALISED) in original.makers
        and (layer := quantized.layer(op))
        and quantized.floats({op.inputs[layer.weights]} & quantized.constants.keys())
    ]
