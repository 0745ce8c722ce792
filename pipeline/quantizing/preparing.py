"""From the user's model to the one that is recorded, and that the quantized ones are built from."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from calispan.pipeline.quantizing.builder import SMALL_MODEL_BYTES
from calispan.pipeline.quantizing.feeds import Feed, sampled
from calispan.pipeline.quantizing.simplifying import simplified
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
from calispan.tasks.graph.lineage import Lineage
from calispan.tasks.graph.parts import Parts, output_parts
from calispan.tasks.inference.rewrites import (
    SAME_IN_FLOAT16,
    SAMPLES_TO_CHECK,
    Outputs,
    agree,
    check_same,
)
from calispan.tasks.inference.sampling import sample_outputs
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.models.model import Model
from calispan.tasks.support.errors import CalispanError, listing, log
from calispan.tasks.support.memory import release_memory
from calispan.tasks.targets.target import Target

_SAMPLES_FOR_SHAPES = 256


class Prepared(NamedTuple):
    files: ModelFiles
    lineage: Lineage
    """From the graph of `unsimplified` to that of `files`."""
    unsimplified: ModelFiles
    original: ModelFiles
    """The user's own operators, wherever their weights now are."""
    parts: Mapping[int, list[Parts]]
    """What each entry point is judged by."""


def prepared_model(
    model: Model, target: Target, kept: Collection[str], feeds: Sequence[Feed], scratch: Path | None
) -> Prepared:
    """The `kept` tensors are not simplified away. Large weights move to `scratch`, if any."""
    original = with_content(model)
    if scratch and original.size > SMALL_MODEL_BYTES:
        original = working_copy(original, scratch)
        release_memory()
    plain, graph = _with_plain_weights(
        _shaped(prepare(original, target.scheme), target, feeds[0]), feeds
    )
    few = {feed.into(original).model.entry: feed.some(SAMPLES_TO_CHECK) for feed in feeds}
    known = {tensor.name for tensor in model.tensors}
    parts = {entry: output_parts(graph, entry, known) for entry in few}

    @cache
    def outputs(files: ModelFiles, entry: int) -> Outputs:
        return sample_outputs(few[entry].into(files), few[entry].dataset)

    def is_same(files: ModelFiles) -> bool:
        return all(
            agree(outputs(original, x), outputs(files, x), SAME_IN_FLOAT16, parts[x]) for x in few
        )

    judged = {each.output for own in parts.values() for each in own}
    files, simple = simplified((plain, graph), target, {*kept, *judged}, is_same)
    for entry in few if files is not original else ():
        check_same(original, outputs(original, entry), outputs(files, entry), parts[entry])
    return Prepared(files, Lineage(graph, simple), plain, original, parts)


def _shaped(files: ModelFiles, target: Target, feed: Feed) -> ModelFiles:
    """For a target that needs fixed shapes, with those of the data."""
    inputs, few = feed.into(files).model.inputs, feed.some(_SAMPLES_FOR_SHAPES).dataset
    if not target.fixed_shapes or not any(None in spec.shape for spec in inputs):
        return files
    shapes, *others = {tuple(x.shape for x in sample.tensors) for sample in few.load()}
    try:
        if others:
            raise ValueError("the samples differ in theirs")
        content = writer_for(target.format).with_fixed_shapes(feed.into(files), shapes)
    except ValueError as error:
        raise CalispanError(
            f"{files.model.label}: --target {target.name} needs fixed shapes, but {error}. Export "
            "the model with the shapes that it will get, and give samples of those."
        ) from None
    if content == files.content:
        return files
    log.info(f"{target.name} needs fixed shapes, so the model gets the data's: {listing(shapes)}.")
    return derived(files.model, content)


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
