"""Give a prepared model the plain weights that quantizers and passes need."""

from collections.abc import Sequence

from calispan.pipeline.jobs.quantize.feeds import Feed, sampled
from calispan.tasks.backends import backend_for, derived, read_graph
from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import Edits
from calispan.tasks.models.model import Loaded


def with_plain_weights(prepared: Loaded, feeds: Sequence[Feed]) -> tuple[Loaded, Graph]:
    """Weights that are computed from constants, as by a cast or a transpose, become constants."""
    graph = read_graph(prepared)
    read = (
        x for op in graph.operators if op.name not in graph.fixed for x in graph.floats(op.inputs)
    )
    computed = {name for name in read if name in graph.fixed and name not in graph.constants}
    constants = sampled(
        prepared, feeds, computed.difference(*(x.outputs for x in graph.scopes.values()))
    )
    if not constants:
        return prepared, graph
    content = backend_for(prepared.model.format).edit(prepared, Edits(constants))
    edited = derived(prepared.model, content)
    return edited, read_graph(edited)
