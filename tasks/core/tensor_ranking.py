"""Rank a model's tensors by the noise that quantizing adds at each."""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.scores import decibels
from calispan.tasks.core.scoring import noise_ratios
from calispan.tasks.graph import Graph
from calispan.tasks.models.model import Model
from calispan.tasks.support.text_table import Row


def rank_tensors(errors: NDArray[np.float64], model: Model, graph: Graph) -> list[Row]:
    """Matched tensors, by how much noise each adds to what its operator was given.

    Ranking by SQNR alone would put the culprit behind every tensor that follows it.
    """
    # A sample that took another branch has NaN there, and counts for nothing.
    totals = noise_ratios(np.where(np.isnan(errors), 0, errors))
    ratios = dict(zip((t.name for t in model.tensors), totals, strict=True))
    ratios = {name: ratio for name, ratio in ratios.items() if not np.isnan(ratio)}
    given: dict[str, float] = {}
    for node in graph.operators:
        worst = max((ratios.get(name, given.get(name, 0)) for name in node.inputs), default=0)
        given |= dict.fromkeys(node.outputs, worst)
    matched = [tensor for tensor in model.tensors if tensor.name in ratios]
    with np.errstate(invalid="ignore"):
        matched.sort(key=lambda t: np.nan_to_num(given.get(t.name, 0) - ratios[t.name]))
    return [
        {
            **tensor.row(),
            "sqnr_db": decibels(ratios[tensor.name]),
            "inputs_sqnr_db": decibels(given.get(tensor.name) or None),
        }
        for tensor in matched
    ]
