"""Give a prepared model the plain weights that quantizers and passes need."""

from calispan.tasks.backends import backend_for, derived, read_graph
from calispan.tasks.chunk.running import sample_tensors
from calispan.tasks.core.edits import Edits
from calispan.tasks.core.graph import Graph
from calispan.tasks.core.model import Loaded
from calispan.tasks.datasets.dataset import Dataset


def with_plain_weights(prepared: Loaded, dataset: Dataset) -> tuple[Loaded, Graph]:
    """Weights that are computed from constants, as by a cast or a transpose, become constants."""
    graph = read_graph(prepared)
    read = (
        x for op in graph.operators if op.name not in graph.fixed for x in graph.floats(op.inputs)
    )
    computed = {name for name in read if name in graph.fixed and name not in graph.constants}
    constants = sample_tensors(prepared, dataset, computed - set(graph.outputs))
    if not constants:
        return prepared, graph
    content = backend_for(prepared.model.format).edit(prepared, Edits(constants))
    edited = derived(prepared.model, content)
    return edited, read_graph(edited)
