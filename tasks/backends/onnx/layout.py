"""Where each tensor of an ONNX model sits: in the main graph, a subgraph or a function's call.

Laying a model out changes it. Every call of a local function gives way to the function's nodes, and
no name is left that two subgraphs share. Keys still refer to the model as it was.

Subgraphs are numbered in the order of the file, each before those inside it, and a then branch
before its else branch. The calls of functions come after all of those.
"""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import helper

from calispan.tasks.graph.tensors import TensorKey

_CALLS = ("If", "Loop", "Scan", "SequenceMap")
_SCAN_WITHOUT_BATCH = 9  # The first operator set in which it has no batch axis.
_MOST_DEPTH = 100
Names = MutableMapping[str, str]


class Site(NamedTuple):
    """An input of a subgraph, or an output of a node."""

    place: TensorKey
    """Its key, as if it were in the main graph."""
    op_type: str
    name: str
    value: str
    """Its name in the model as laid out."""


@dataclass(eq=False)
class Body:
    """The main graph, a subgraph, or one call of a function."""

    graph: Any
    """None for a call."""
    parent: "Body | None" = None
    caller: tuple[int, str, str] = (0, "", "")
    """The calling node's position and type, and what this is to it."""
    number: int = 0
    sites: list[Site] = field(default_factory=list)

    @property
    def host(self) -> "Body":
        """The one whose graph holds its nodes."""
        return self.parent.host if self.graph is None and self.parent else self

    @property
    def role(self) -> str:
        if not self.parent:
            return "the main one"
        position, op_type, part = self.caller
        return f"the {part} of {TensorKey(0, self.parent.number, 'op', position)}, {op_type}"


def is_call(domain: str, op_type: str, opset: int) -> bool:
    """Whether such a node's subgraphs are observed."""
    return not domain and op_type in _CALLS and (op_type != "Scan" or opset >= _SCAN_WITHOUT_BATCH)


def opset_of(proto: Any) -> int:
    return next((x.version for x in proto.opset_import if x.domain in ("", "ai.onnx")), 0)


def graph_attributes(node: Any) -> list[Any]:
    found = (attribute for attribute in node.attribute if attribute.HasField("g"))
    return sorted(found, key=lambda attribute: attribute.name, reverse=True)


def nested(graph: Any) -> Iterator[Any]:
    """The graph, and all that lie inside it."""
    yield graph
    for node in graph.node:
        for attribute in graph_attributes(node):
            yield from nested(attribute.g)


def defined(graph: Any) -> list[str]:
    values = (*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer))
    return [*(x.name for x in values), *(x for node in graph.node for x in node.output if x)]


class Layout:
    """Raises ValueError for functions that call each other without end."""

    def __init__(self, proto: Any) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in proto.functions}
        domains = {entry.domain for entry in proto.opset_import}
        needed = {x.domain: x for function in proto.functions for x in function.opset_import}
        proto.opset_import.extend(x for domain, x in needed.items() if domain not in domains)
        self._opset = opset_of(proto)
        self._reserved = {name for graph in nested(proto.graph) for name in defined(graph)}
        self._taken: set[str] = set()
        self.bodies = [Body(proto.graph)]
        self.closed: list[str] = []
        """The nodes whose subgraphs are not observed."""
        self._lay_out(self.bodies[0], {}, 0)
        del proto.functions[:]
        self.bodies = [body for body in self.bodies if self._is_observed(body)]
        self.bodies.sort(key=lambda body: body.graph is None)
        for number, body in enumerate(self.bodies):
            body.number = number

    def values(self) -> dict[TensorKey, str]:
        return {
            site.place._replace(subgraph=body.number): site.value
            for body in self.bodies
            for site in body.sites
        }

    def _is_observed(self, body: Body) -> bool:
        return not body.parent or (bool(body.caller[2]) and self._is_observed(body.parent))

    def _lay_out(self, body: Body, outer: Names, depth: int) -> None:
        graph = body.graph
        own = {name: self._claim(name) for name in dict.fromkeys(defined(graph))}
        names = ChainMap(own, outer)
        stored = [*graph.initializer, *(x.values for x in graph.sparse_initializer)]
        constants = {tensor.name for tensor in stored}
        for position, value in enumerate(x for x in graph.input if x.name not in constants):
            place = TensorKey(0, 0, "input", position)
            body.sites.append(Site(place, "INPUT", value.name, own[value.name]))
        for value in (*graph.input, *graph.output, *graph.value_info, *stored):
            value.name = names.get(value.name, value.name)
        if not self._functions:  # Nothing is added, so no node need be copied.
            self._place(body, graph.node, names, "", depth, None)
            return
        nodes = [helper.make_node("", [], []) for _ in graph.node]
        for copy, node in zip(nodes, graph.node, strict=True):
            copy.CopyFrom(node)
        del graph.node[:]
        self._place(body, nodes, names, "", depth, graph.node)

    def _place(
        self, body: Body, nodes: Sequence[Any], names: Names, prefix: str, depth: int, into: Any
    ) -> None:
        if depth > _MOST_DEPTH:
            raise ValueError("its functions call each other without end")
        for position, node in enumerate(nodes):
            body.sites += [
                Site(TensorKey(0, 0, "op", position, i), node.op_type, prefix + name, names[name])
                for i, name in enumerate(node.output)
                if name
            ]
            if depth:
                node.input[:] = [names.get(name, name) for name in node.input]
                node.output[:] = [names.get(name, name) for name in node.output]
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                self.bodies.append(Body(None, body, (position, node.op_type, "function")))
                self._inline(self.bodies[-1], node, function, depth + 1, into)
                continue
            if into is not None:
                into.append(node)
                node = into[-1]
            observed = is_call(node.domain, node.op_type, self._opset)
            for attribute in graph_attributes(node):
                part = attribute.name.replace("_", " ") if observed else ""
                self.closed += [] if observed else [f"{node.output[0]} ({node.op_type})"]
                self.bodies.append(Body(attribute.g, body, (position, node.op_type, part)))
                self._lay_out(self.bodies[-1], names, depth + 1)

    def _inline(self, body: Body, call: Any, function: Any, depth: int, into: Any) -> None:
        prefix = f"{next(filter(None, call.output), call.op_type)}/"
        names = dict.fromkeys(function.input, "")
        names |= zip(function.input, call.input, strict=False)
        copies = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in names:
                copies.append(helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual
        given = {x.name: x for x in (*function.attribute_proto, *call.attribute)}
        nodes = [helper.make_node("", [], []) for _ in function.node]
        for copy, node in zip(nodes, function.node, strict=True):
            copy.CopyFrom(node)
            copy.name = node.name and prefix + node.name
            _bind(copy, given)
            names |= {x: self._fresh(prefix + x) for x in node.output if x and x not in names}
        self._place(body, nodes, names, prefix, depth, into)
        into.extend(copies)

    def _claim(self, name: str) -> str:
        if name in self._taken:
            return self._fresh(name)
        self._taken.add(name)
        return name

    def _fresh(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken or name in self._reserved:
            name, number = f"{wanted}_{number}", number + 1
        self._taken.add(name)
        return name


def _bind(node: Any, given: dict[str, Any]) -> None:
    """Give the attributes that refer to a function's own the values that its call has for them."""
    for position, attribute in reversed(list(enumerate(node.attribute))):
        name, source = attribute.name, attribute.ref_attr_name
        if source in given:
            attribute.CopyFrom(given[source])
            attribute.name = name
        elif source:
            del node.attribute[position]
        elif attribute.HasField("g"):
            for inner in attribute.g.node:
                _bind(inner, given)
