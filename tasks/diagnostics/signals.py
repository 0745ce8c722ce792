"""Tell the tensors that depend on the sample from weights, which some files compute at run time."""

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Runs
from calispan.tasks.graph import Graph

_MAKE_WEIGHTS = {"dequantize", "densify", "dequantizelinear", "cast", "constant", "constantofshape"}


def find_signals(runs: Runs, graph: Graph | None) -> NDArray[np.bool_]:
    """Without the graph, weights are known by their operator and by never changing."""
    if graph:
        constants = {op.name for op in graph.operators if op.op_type.startswith("Constant")}
        names = (graph.keyed.get(tensor.key) for tensor in runs.tensors)
        return np.array([name not in graph.fixed and name not in constants for name in names])
    steady = [
        tensor.op_type.lower() in _MAKE_WEIGHTS and _is_steady(runs, column)
        for column, tensor in enumerate(runs.tensors)
    ]
    return ~np.array(steady)


def _is_steady(runs: Runs, column: int) -> bool:
    return all(len(np.unique(table[:, column])) == 1 for table in (runs.minima, runs.maxima))
