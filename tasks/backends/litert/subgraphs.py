"""How a .tflite or .circle model's subgraphs call each other."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from calispan.tasks.backends.litert.flatbuffer import DTYPES, Op, ints, opcode, operator_name, text
from calispan.tasks.backends.protocol import Enter
from calispan.tasks.graph.tensors import TensorKey
from calispan.tasks.models.model import Subgraph

LOOPS = (Op.WHILE, Op.STABLEHLO_WHILE)
CALLS = (*LOOPS, Op.IF, Op.STABLEHLO_CASE, Op.STABLEHLO_COMPOSITE)
# Run by itself, a subgraph would not see the state that these share with the rest of the model.
_SHARING_STATE = (Op.VAR_HANDLE, Op.HASHTABLE)
_ROLES = {"cond": "condition", "then": "then branch", "else": "else branch"}


def called(operator: Any) -> list[int]:
    """The subgraphs that an operator runs, in the order of its options."""
    return [number for options, name in _references(operator) for number in _numbers(options, name)]


def reachable(tree: Any, numbers: Sequence[int]) -> list[int]:
    """These subgraphs, and then all that they can run."""
    found = list(dict.fromkeys(numbers))
    for number in found:
        for operator in tree.subgraphs[number].operators:
            found += [each for each in dict.fromkeys(called(operator)) if each not in found]
    return found


def entries(tree: Any) -> list[int]:
    return sorted({0, *(each.subgraphIndex for each in tree.signatureDefs or ())})


def is_replayable(tree: Any, operator: Any) -> bool:
    """Whether it is a call whose subgraphs can run by themselves."""
    if opcode(tree, operator) not in CALLS:
        return False
    graphs = [tree.subgraphs[number] for number in reachable(tree, called(operator))]
    return bool(graphs) and not any(
        any(opcode(tree, each) in _SHARING_STATE for each in graph.operators)
        or any(tensor.isVariable for tensor in graph.tensors)
        or any(graph.tensors[index].type not in DTYPES for index in graph.inputs + graph.outputs)
        for graph in graphs
    )


def keeps_state(tree: Any, entry: int) -> bool:
    """Whether a call can change what the next one reads. Variables that are set once cannot."""
    found = [entry]
    for number in found:
        graph = tree.subgraphs[number]
        for operator in graph.operators:
            code, read = (
                opcode(tree, operator),
                (graph.tensors[x] for x in operator.inputs if x >= 0),
            )
            if code == Op.ASSIGN_VARIABLE or any(tensor.isVariable for tensor in read):
                return True
            if code != Op.CALL_ONCE:
                found += [each for each in dict.fromkeys(called(operator)) if each not in found]
    return False


def observed_subgraphs(tree: Any) -> dict[int, Subgraph]:
    """In the file's order."""
    names = {each.subgraphIndex: text(each.signatureKey) for each in tree.signatureDefs or ()}
    found: dict[int, Subgraph] = {}

    def visit(number: int, role: str, entry: int) -> None:
        known = found.get(number, Subgraph(number, role, frozenset(), number))
        if entry not in known.entries:
            found[number] = known._replace(entries=known.entries | {entry})
            for position, operator in enumerate(tree.subgraphs[number].operators):
                if is_replayable(tree, operator):
                    caller = (
                        f"{TensorKey(0, number, 'op', position)}, {operator_name(tree, operator)}"
                    )
                    for callee, part in _roles(operator):
                        visit(callee, f"the {part} of {caller}", entry)

    for entry in entries(tree):
        visit(entry, f"the signature '{names[entry]}'" if entry in names else "the main one", entry)
    return dict(sorted(found.items()))


def keep_subgraphs(tree: Any, numbers: Sequence[int]) -> None:
    """Only these, in this order, and what they can run."""
    places = {old: new for new, old in enumerate(reachable(tree, numbers))}
    tree.subgraphs = [tree.subgraphs[old] for old in places]
    for operator in (operator for graph in tree.subgraphs for operator in graph.operators):
        for options, name in _references(operator):
            moved = [places[old] for old in _numbers(options, name)]
            setattr(options, name, moved if name.endswith("Indices") else moved[0])
    tree.signatureDefs = [x for x in tree.signatureDefs or () if x.subgraphIndex in places]
    for signature in tree.signatureDefs:
        signature.subgraphIndex = places[signature.subgraphIndex]


def replay_call(code: int, subgraphs: Sequence[int], inputs: list[Any], enter: Enter) -> None:
    if code in LOOPS:
        condition, body = subgraphs
        while enter(condition, inputs)[0].item():
            inputs = enter(body, inputs)
    elif code == Op.IF:
        enter(subgraphs[0 if inputs[0].item() else 1], inputs[1:])
    elif code == Op.STABLEHLO_CASE:
        choice = inputs[0].item()
        enter(subgraphs[choice if 0 <= choice < len(subgraphs) else -1], inputs[1:])
    else:
        enter(subgraphs[0], inputs)


def _references(operator: Any) -> Iterator[tuple[Any, str]]:
    for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
        yield from ((options, name) for name in vars(options) if "SubgraphInd" in name)


def _numbers(options: Any, name: str) -> list[int]:
    value = getattr(options, name)
    return [] if value is None else ints(np.ravel(value))


def _roles(operator: Any) -> Iterator[tuple[int, str]]:
    for options, name in _references(operator):
        part = name.partition("Subgraph")[0]
        yield from ((number, _ROLES.get(part, part)) for number in _numbers(options, name))
