"""Cut a model into blocks, at the places that only its residual stream crosses.

A tensor is a *signal* if its values depend on a matrix. The others, such as masks and rotary
tables, are made again in each block that reads them, so they never keep two blocks together.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calispan.tasks.graph import Kind, Operator
from calispan.tasks.graph.dataflow import Dataflow
from calispan.tasks.graph.matrices import Matrix

_MOST_LAYERS = 12
"""A block that has this many ends at the next narrow place, even if more than a stream crosses."""
# ONNX Runtime's norms that add two inputs first, and give that sum as their fourth output.
_ADDING_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


class Stage(NamedTuple):
    """Matrices that read one tensor, and are rounded together."""

    matrices: tuple[Matrix, ...]
    source: str = ""
    """Empty if there is nothing to learn from, as for a table."""
    aim: str = ""
    """The tensor to bring back to the float model's: the source, or a sum that the layer is in."""


class Block(NamedTuple):
    entering: tuple[str, ...]
    leaving: tuple[str, ...]
    signals: tuple[str, ...]
    """Those of `leaving` that are no mere shapes."""
    applied: tuple[Matrix, ...]
    stages: tuple[Stage, ...]
    """A matrix that several blocks apply is rounded in the last one that multiplies by it."""


def worth_rounding(flow: Dataflow, matrices: Sequence[Matrix]) -> list[Matrix]:
    """Without the tables that are no embeddings, such as those of rotary positions.

    An embedding leads to a product before any other product does, or else joins a later signal.
    """
    products = {x.name for own in matrices for x in own.readers if x.kind is Kind.PRODUCT}
    later: set[str] = set()
    firsts = []
    for operator, read in flow.reads.items():
        if operator.name in products and later.isdisjoint(read):
            firsts.append(operator.name)
        if operator.name in products or not later.isdisjoint(read):
            later.update(operator.outputs)
    kept = products | {operator.name for operator in flow.leading_to(firsts)}

    def joins(lookup: Operator) -> bool:
        """Whether its rows reach a product, other than as factors of another product's result."""
        own = set(lookup.outputs)
        for operator, read in flow.reads.items():
            scales = operator.kind is Kind.MULTIPLY and not later.isdisjoint(set(read) - own)
            if not (own.isdisjoint(read) or scales or operator.kind is Kind.MEASURE):
                own.update(operator.outputs)
        return not own.isdisjoint(products)

    return [
        x for x in matrices if not products or any(y.name in kept or joins(y) for y in x.readers)
    ]


def find_blocks(flow: Dataflow, matrices: Sequence[Matrix], outputs: Sequence[str]) -> list[Block]:
    """Empty if no matrix leads to these outputs."""
    owners = {reader.name: matrix for matrix in matrices for reader in matrix.readers}
    chain = _Chain(flow, owners, outputs)
    layers = [operator for operator in chain.operators if operator.name in owners]
    if not layers:
        return []
    users = defaultdict(list)
    for layer in layers:
        users[owners[layer.name]].append(layer)
    # Those in branches are rounded at once, with nothing to learn from.
    unseen = [Stage((matrix,)) for matrix in matrices if matrix not in users]
    blocks = []
    for start, stop in pairwise([0, *chain.cuts(layers), len(chain.operators)]):
        own = [layer for layer in layers if start <= chain.places[layer] < stop]
        is_last = stop == len(chain.operators)
        leaving = (
            tuple(x for x in outputs if x in chain.signals) if is_last else chain.crossing(stop)
        )
        stages = _stages(chain, own, owners, users, stop)
        blocks.append(
            Block(
                chain.crossing(start),
                leaving,
                tuple(name for name in leaving if name in chain.signals),
                tuple(dict.fromkeys(owners[layer.name] for layer in own)),
                (*(() if start else unseen), *stages),
            )
        )
    return blocks


def _stages(
    chain: "_Chain",
    layers: Sequence[Operator],
    owners: Mapping[str, Matrix],
    users: Mapping[Matrix, Sequence[Operator]],
    stop: int,
) -> list[Stage]:
    groups = defaultdict(list)
    for layer in layers:
        readers = users[owners[layer.name]]
        products = [reader for reader in readers if reader.kind is Kind.PRODUCT]
        if layer is (products or readers)[-1]:
            # One that others share cannot make up for the errors of this place alone.
            groups[layer.inputs[0] if products else "", len(readers) == 1].append(layer)
    stages = []
    for (source, is_alone), own in groups.items():
        matrices, aim = tuple(owners[layer.name] for layer in own), source if is_alone else ""
        if aim and not own[1:] and not own[0].activates:
            (total, is_residual), (rows, columns) = chain.sum_of(own[0]), matrices[0].shape
            if (is_residual or rows < columns) and chain.born[total] < stop:
                aim = total
        stages.append(Stage(matrices, source, aim))
    return stages


class _Chain:
    """The operators that work on signals, in order, and how long each of their results lives."""

    def __init__(self, flow: Dataflow, layers: Collection[str], outputs: Sequence[str]) -> None:
        self.operators: list[Operator] = []
        self.signals: set[str] = set()
        self.born: dict[str, int] = {}
        self._last_read: dict[str, int] = {}
        self._readers: dict[str, list[Operator]] = defaultdict(list)
        measured: dict[
            str, set[str]
        ] = {}  # For what is no signal, the shapes that it is made from.
        for operator in flow.leading_to(outputs):
            read, made = flow.reads[operator], list(filter(None, operator.outputs))
            roots = {y for x in read for y in ([x] if x in self.born else measured.get(x, ()))}
            if operator.name not in layers and self.signals.isdisjoint(read):
                measured |= dict.fromkeys(made, roots)
                continue
            self._last_read |= dict.fromkeys(roots, len(self.operators))
            self.born |= dict.fromkeys(made, len(self.operators))
            self.operators.append(operator)
            if operator.kind is not Kind.MEASURE:
                self.signals.update(made)
                for name in read:
                    self._readers[name].append(operator)
        self._last_read |= dict.fromkeys(self.born.keys() & set(outputs), len(self.operators))
        self.places = {operator: place for place, operator in enumerate(self.operators)}

    def crossing(self, place: int) -> tuple[str, ...]:
        """What is made before the operator at that place, and read by it or a later one."""
        return tuple(
            x for x, born in self.born.items() if born < place <= self._last_read.get(x, 0)
        )

    def sum_of(self, layer: Operator) -> tuple[str, bool]:
        """The last tensor that has the layer's result as a term, and whether it adds a signal."""
        name, is_residual = layer.name, False
        while not is_residual and len(self._readers[name]) == 1:
            (reader,) = self._readers[name]
            is_norm = reader.op_type in _ADDING_NORMS and any(reader.outputs[3:])
            adds = is_norm or (reader.kind is Kind.ADD and not reader.activates)
            if not adds and reader.kind is not Kind.RESHAPE and reader.op_type != "Identity":
                break
            is_residual = adds and len(self.signals.intersection(reader.inputs)) > 1
            name = reader.outputs[3 if is_norm else 0]
        return name, is_residual

    def cuts(self, layers: Sequence[Operator]) -> list[int]:
        changes = np.zeros(len(self.operators) + 2, int)
        for name in self.signals & self._last_read.keys():
            changes[self.born[name] + 1] += 1
            changes[self._last_read[name] + 1] -= 1
        widths, cuts, earliest, count = changes.cumsum(), [], 0, 0
        for layer, following in pairwise(layers):
            total, is_residual = self.sum_of(layer)
            earliest, count = max(earliest, self.born[total] + 1), count + 1
            between = widths[earliest : self.places[following] + 1]
            if not len(between) or following.kind is Kind.LOOKUP:
                continue
            # A norm that adds gives the stream twice: as it is, and normalised.
            if between.min() <= 1 + is_residual or count >= _MOST_LAYERS:
                cuts.append(earliest + int(between.argmin()))
                count = 0
        return cuts
