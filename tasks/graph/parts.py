"""The parts of an output that are scored apart, so that a large signal cannot hide a small one.

They are the whole output, each piece that was concatenated into it, and each channel where there
are few. A softmax's probabilities are one part: that of a rare class is rightly near zero.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.graph import Graph, Kind, Operator, Shape
from calispan.tasks.graph.channel_axes import channel_axes
from calispan.tasks.graph.selections import Selection, selected_outputs
from calispan.tasks.graph.whole_numbers import may_be_whole

MOST_CHANNELS = 64
_KEEPING = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.CAST)
_ELEMENTWISE = (Kind.ADD, Kind.MULTIPLY, Kind.SIGMOID, Kind.RECTIFIER)
ShapeOf = Callable[[str], Any]


class Members(NamedTuple):
    """Each has an entry for every value."""

    parts: NDArray[np.intp]
    """The part that it is in, or -1 for none."""
    class_scores: NDArray[np.bool_] | None = None
    """Whether it comes from a sigmoid."""


@dataclass
class _Source:
    """A tensor on the way from the pieces to the output."""

    name: str
    shape: Shape | None
    maker: Operator | None = None
    inputs: list["_Source"] = field(default_factory=list)
    piece: int = 0

    def walk(self) -> Iterator["_Source"]:
        yield self
        for source in self.inputs:
            yield from source.walk()


@dataclass(frozen=True)
class Parts:
    output: str
    axis: int
    pieces: tuple[str, ...]
    """Empty unless there are several."""
    _softmaxes: tuple[bool, ...]
    _root: _Source
    bounded: bool = False
    """Whether it holds only probabilities, of which none can be huge."""
    may_be_whole: bool = False
    _sigmoids: tuple[bool, ...] = ()
    selection: Selection | None = None
    """What picks its rows, if anything. It is then only matched, and has no parts."""

    @cached_property
    def labels(self) -> list[str]:
        channels = (f"channel {channel}" for channel in range(MOST_CHANNELS))
        return ["whole", *(f"piece {name}" for name in self.pieces), *channels]

    @cached_property
    def on_the_way(self) -> dict[str, Shape | None]:
        """The tensors whose shapes place the pieces, with the shapes that the model declares."""
        return {source.name: source.shape for source in self._root.walk()} if self.pieces else {}

    def members(self, shape: tuple[int, ...], shape_of: ShapeOf) -> list[Members]:
        """For pieces, and then for channels."""
        found, judged = [], np.array(not all(self._softmaxes))
        classes = np.array(all(self._sigmoids))
        with suppress(ValueError, TypeError):  # Where a shape is not known.
            if self.pieces:
                pieces = _pieces(self._root, shape_of).reshape(shape)
                found, judged = [Members((1 + pieces).ravel())], ~np.array(self._softmaxes)[pieces]
                classes = np.array(self._sigmoids)[pieces]
        axis = self.axis if -len(shape) <= self.axis < len(shape) else -1
        if shape and 1 < shape[axis] <= MOST_CHANNELS and judged.any():
            channels = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape[axis:]) - 1))
            parts = np.where(judged, np.broadcast_to(1 + len(self.pieces) + channels, shape), -1)
            scores = np.broadcast_to(classes, shape).ravel() if classes.any() else None
            found.append(Members(parts.ravel(), scores))
        return found


def output_parts(graph: Graph, entry: int = 0, known: Collection[str] | None = None) -> list[Parts]:
    """For each output, and then for each other tensor that goes into a selection.

    `known` has the tensors that can be read in both models, if not all can.
    """
    axes, whole, found = channel_axes(graph), may_be_whole(graph), []
    outputs, selections = graph.scopes[entry].outputs, selected_outputs(graph, entry)
    for name, each in selections.items():
        if known is not None and not set(known) >= set(each.sources):
            selections[name] = each._replace(sources=())
    inner = {x: None for each in selections.values() for x in each.sources if x not in outputs}
    for output in (*outputs, *inner):
        if selection := selections.get(output):
            found.append(Parts(output, -1, (), (True,), _Source(output, None), selection=selection))
            continue
        leaves: list[str] = []
        root = _trace(graph, output, leaves)
        makers = [_last_to_compute(graph, name) for name in leaves]
        softmaxes = tuple(bool(x and x.gives_probabilities) for x in makers)
        sigmoids = tuple(bool(x and x.kind is Kind.SIGMOID) for x in makers)
        bounded = all(x and (x.gives_probabilities or x.kind is Kind.SIGMOID) for x in makers)
        pieces = tuple(leaves) if len(leaves) > 1 else ()
        found.append(
            Parts(
                output,
                axes.get(output, -1),
                pieces,
                softmaxes,
                root,
                bounded,
                output in whole,
                sigmoids,
            )
        )
    return found


def _trace(graph: Graph, name: str, leaves: list[str]) -> _Source:
    """Follow a tensor back as far as a concatenation lies behind it."""
    source, path = _Source(name, graph.type_of(name).shape), [name]
    while (maker := graph.makers.get(path[-1])) and (passed := _passed_on(graph, maker)):
        path.append(passed)
    if not maker or maker.kind is not Kind.CONCAT:
        source.piece = leaves.index(name) if name in leaves else len(leaves)
        leaves[source.piece : source.piece + 1] = [name]
    else:
        source.maker = graph.makers[name]
        source.inputs = [_trace(graph, each, leaves) for each in path[1:2] or maker.inputs]
    return source


def _passed_on(graph: Graph, operator: Operator) -> str:
    """The one input of which each value becomes one value of the output."""
    varying = [name for name in operator.inputs if name and name not in graph.fixed]
    if operator.kind in _KEEPING:
        return operator.inputs[0]
    return varying[0] if operator.kind in _ELEMENTWISE and len(varying) == 1 else ""


def _last_to_compute(graph: Graph, name: str) -> Operator | None:
    while (maker := graph.makers.get(name)) and maker.kind in (*_KEEPING, Kind.SLICE):
        name = maker.inputs[0]
    return maker


def _pieces(source: _Source, shape_of: ShapeOf) -> NDArray[np.intp]:
    shape, maker = tuple(map(int, shape_of(source.name))), source.maker
    inputs = [_pieces(each, shape_of) for each in source.inputs]
    if not maker:
        return np.broadcast_to(source.piece, shape)
    if maker.kind is Kind.CONCAT:
        return (np.stack if inputs[0].ndim < len(shape) else np.concatenate)(inputs, maker.axis)
    if maker.kind is Kind.TRANSPOSE:
        return inputs[0].transpose(maker.permutation or ())
    return inputs[0].reshape(shape) if maker.kind in _KEEPING else np.broadcast_to(inputs[0], shape)
