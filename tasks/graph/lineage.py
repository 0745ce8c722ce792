"""Lineage: which operators of a simplified model do the work of each of the user's own."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from calispan.tasks.graph import Graph, Operator


@dataclass(frozen=True, eq=False)
class Lineage:
    """It follows from the names, since a tensor that keeps its name keeps its values."""

    before: Graph
    after: Graph

    def heirs(self, names: Iterable[str]) -> set[str]:
        return {heir for name in names for heir in self._heirs.get(name, ())}

    def forebears(self, name: str) -> list[Operator]:
        """Without those that only passed values on, and are gone."""
        return self._forebears.get(name) or [self.after.makers[name]]

    @cached_property
    def _heirs(self) -> dict[str, set[str]]:
        before, after, found = self.before, self.after, dict[str, set[str]]()
        for operator in reversed(before.operators):
            heirs = [after.makers[name] for name in operator.outputs if name in after.makers]
            for heir in heirs:  # And the new operators that lead to them, as when one is unfused.
                new = (x for x in heir.inputs if x in after.makers and x not in before.makers)
                heirs += [x for x in map(after.makers.__getitem__, new) if x not in heirs]
            found[operator.name] = {heir.name for heir in heirs}
            if not heirs and operator.name not in before.fixed:  # It was folded into what follows.
                readers = (reader for name in operator.outputs for reader in before.readers[name])
                found[operator.name] = {x for each in readers for x in found.get(each.name, ())}
        return found

    @cached_property
    def _forebears(self) -> dict[str, list[Operator]]:
        found = defaultdict(list)
        for operator in self.before.operators:
            if operator.computes or operator.name in self.after.makers:
                for heir in self._heirs[operator.name]:
                    found[heir].append(operator)
        return found
