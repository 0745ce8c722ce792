"""Orders: what the user has decided about single tensors and operators."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase

from calispan.tasks.graph import Graph
from calispan.tasks.schemes.scheme import FLOAT
from calispan.tasks.support.errors import CalispanError, listing
from calispan.tasks.targets.recipe import Bounds, Decision, Reason, Recipe, named_scheme


@dataclass(frozen=True)
class Orders:
    corrections: Mapping[str, Bounds] = field(default_factory=dict)
    in_float: Collection[str] = ()
    wide: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The operators that each pattern names."""
    io: str | None = None

    def applied(self, recipe: Recipe, graph: Graph) -> Recipe:
        # What must stay exact, or has no range, is not quantized for being named.
        wide = sorted(recipe.integer & {name for own in self.wide.values() for name in own})
        recipe = recipe.deciding(Decision(recipe.target.wide, Reason.ASKED), wide)
        recipe = recipe.deciding(Decision(FLOAT, Reason.ASKED), sorted(self.in_float))
        if self.io:
            whole = [name for name, each in recipe.io.items() if each.reason is Reason.WHOLE]
            if whole and self.io != FLOAT.name:
                raise CalispanError(
                    f"--io {self.io} cannot apply to {listing(whole)}: {Reason.WHOLE.value}. "
                    "Leave --io out."
                )
            recipe = recipe.deciding(Decision(named_scheme(self.io, recipe.target)), io=recipe.io)
        _check_ranges(recipe, graph)
        return recipe


def _check_ranges(recipe: Recipe, graph: Graph) -> None:
    quantized = (op for op in graph.operators if op.name in recipe.static)
    needed = {name for name, each in recipe.io.items() if each.scheme != FLOAT}
    needed.update(name for op in quantized for name in graph.floats(op.inputs + op.outputs))
    needed &= {*graph.sources, *graph.makers}  # A recurrent cell's state has no range.
    if lacking := sorted(needed - recipe.ranges.keys() - graph.constants.keys()):
        raise CalispanError(
            f"There is no finite range for {listing(lacking)}, so that cannot be quantized. "
            "Give one with --set NAME=MIN,MAX, or leave it in float."
        )


def matching(graph: Graph, patterns: Iterable[str], keys: Mapping[str, str], flag: str) -> set[str]:
    """The operators that are of such a type or name, or that make a tensor of such a name or key.

    The name of an input or of weights stands for the operators that read them.
    """
    operators = [op for op in graph.operators if graph.floats(op.inputs + op.outputs)]
    names = {
        op.name: [*op.outputs, op.alias, *(x for x in op.inputs if x not in graph.makers)]
        for op in operators
    }
    found = set()
    for pattern in patterns:
        exact = keys.get(pattern, pattern)
        matched = {name for name, own in names.items() if exact and exact in own}
        if not matched:  # A name such as "x[0]" would mean something else as a glob.
            matched = {
                name
                for name, own in names.items()
                if any(x and fnmatchcase(x, pattern) for x in own)
            }
        if not matched:
            matched = {
                op.name
                for op in operators
                if fnmatchcase(op.op_type.casefold(), pattern.casefold())
            }
        matched |= {op.name for op in operators if op.op_type == pattern}
        if not matched:
            close = get_close_matches(pattern, list(names))
            hint = f"Did you mean {listing(close)}? " if close else ""
            raise CalispanError(
                f"{flag} '{pattern}' matches no float tensor and no operator. {hint}"
                f"The operators are {listing(sorted({op.op_type for op in operators}), 30)}."
            )
        found |= matched
    return found
