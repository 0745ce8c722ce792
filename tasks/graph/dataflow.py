"""Dataflow: which operators of an entry point lead to which of its tensors."""

from collections.abc import Collection, Iterable

from calispan.tasks.graph import Graph, Kind, Operator


class Dataflow:
    """A branch or a loop is one operator, which reads whatever its subgraphs read from outside."""

    def __init__(self, graph: Graph, entry: int) -> None:
        self.graph, self.inputs = graph, graph.scopes[entry].inputs
        self.reads: dict[Operator, tuple[str, ...]] = {}
        """In the order of the file."""
        visible, inner = set(self.inputs), list[str]()
        for operator in graph.operators:
            if operator.subgraph != entry:
                inner += operator.inputs
            elif operator.name not in graph.constants:
                read = dict.fromkeys([*operator.inputs, *inner * (operator.kind is Kind.CALL)])
                self.reads[operator] = tuple(
                    x for x in read if x in visible or x in graph.constants
                )
                visible.update(filter(None, operator.outputs))
                inner = []
        self._places = {operator: place for place, operator in enumerate(self.reads)}

    def leading_to(self, wanted: Iterable[str], given: Collection[str] = ()) -> list[Operator]:
        """The operators that make these tensors from those, the inputs and the constants."""
        found, waiting = set(), list(wanted)
        while waiting:
            maker = self.graph.makers.get(name := waiting.pop())
            if name not in given and maker in self.reads and maker not in found:
                found.add(maker)
                waiting += self.reads[maker]
        return sorted(found, key=self._places.__getitem__)

    def ends_of(self, operators: Collection[Operator]) -> list[str]:
        """What these operators must be given, constants included."""
        made = {name for operator in operators for name in operator.outputs}
        read = (name for operator in operators for name in self.reads[operator])
        return [name for name in dict.fromkeys(read) if name not in made]
