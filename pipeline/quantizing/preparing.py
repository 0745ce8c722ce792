"""From the user's model to the one that is recorded, and that the quantized ones are built from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from calispan.pipeline.quantizing.builder import SMALL_MODEL_BYTES
from calispan.pipeline.quantizing.feeds import Feed, sampled
from calispan.tasks.backends import (
    derived,
    prepare,
    read_graph,
    with_content,
    working_copy,
    writer_for,
)
from calispan.tasks.graph import Graph
from calispan.tasks.graph.edits import Edits
from calispan.tasks.inference.rewrites import SAMPLES_TO_CHECK, check_same
from calispan.tasks.inference.sampling import sample_outputs
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.schemes.scheme import Scheme
from calispan.tasks.support.memory import release_memory


class Prepared(NamedTuple):
    files: ModelFiles
    graph: Graph
    original: ModelFiles
    """The user's own operators, wherever their weights now are."""


def prepared_model(
    model: Model, scheme: Scheme, feeds: Sequence[Feed], scratch: Path | None
) -> Prepared:
    """A large model's weights move to the `scratch` folder, if there is one."""
    original = with_content(model)
    if scratch and original.size > SMALL_MODEL_BYTES:
        original = working_copy(original, scratch)
        release_memory()
    files, graph = _with_plain_weights(prepare(original, scheme), feeds)
    for feed in (x.some(SAMPLES_TO_CHECK) for x in feeds if files is not original):
        check_same(
            original, *(sample_outputs(feed.into(x), feed.dataset) for x in (original, files))
        )
    return Prepared(files, graph, original)


def _with_plain_weights(files: ModelFiles, feeds: Sequence[Feed]) -> tuple[ModelFiles, Graph]:
    """Weights that are computed from constants, as by a cast or a transpose, become constants."""
    graph = read_graph(files)
    read = (
        x for op in graph.operators if op.name not in graph.fixed for x in graph.floats(op.inputs)
    )
    computed = {name for name in read if name in graph.fixed and name not in graph.constants}
    constants = sampled(
        files, feeds, computed.difference(*(x.outputs for x in graph.scopes.values()))
    )
    if not constants:
        return files, graph
    edited = derived(files.model, writer_for(files.model.format).edit(files, Edits(constants)))
    return edited, read_graph(edited)
