"""Simplify a prepared model, by those rules that keep what the user's own file gives."""

from collections.abc import Callable, Collection, Sequence

from calispan.tasks.backends import derived, read_graph, writer_for
from calispan.tasks.graph import Graph
from calispan.tasks.graph.folding import folded_scales
from calispan.tasks.models.files import ModelFiles
from calispan.tasks.support.errors import ResourceError, log
from calispan.tasks.targets.target import Target

_FOLDING = "norms and scales"
Stage = tuple[ModelFiles, Graph]


def simplified(
    start: Stage, target: Target, kept: Collection[str], is_same: Callable[[ModelFiles], bool]
) -> Stage:
    """All rules are checked at once, and each by itself only if that fails."""

    def checked(stage: Stage, rules: Sequence[str]) -> Stage | None:
        try:
            found = _applied(stage, rules, kept)
            return found if found[0] is stage[0] or is_same(found[0]) else None
        except (MemoryError, ResourceError):
            raise
        except Exception:  # A rule may meet a form that it does not know. None is needed.
            return None

    writer = writer_for(target.format)
    rules = (*writer.SIMPLIFICATIONS, *filter(target.rewrites, writer.EQUAL_FORMS), _FOLDING)
    if found := checked(start, rules):
        return found
    for rule in rules:
        if not (found := checked(start, [rule])):
            log.info(f"The simplification '{rule}' is left out, since it does not fit this model.")
        start = found or start
    return start


def _applied(stage: Stage, rules: Sequence[str], kept: Collection[str]) -> Stage:
    files, graph = stage
    writer = writer_for(files.model.format)
    if content := writer.simplify(files, rules, kept):
        graph = read_graph(files := derived(files.model, content))
    if _FOLDING in rules and (edits := folded_scales(graph, kept)).layers:
        graph = read_graph(files := derived(files.model, writer.edit(files, edits)))
    return files, graph
