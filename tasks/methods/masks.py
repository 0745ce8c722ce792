"""Masks: values so far from a signal that no 8-bit scale can cover both.

They are known by their role. A mask takes the place of some of a signal's values, or is added to
them, so that those lose a softmax or a maximum. Data without padding never shows one.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from calispan.tasks.core.ranges import Ranges
from calispan.tasks.graph import MOVING, Graph, Kind, Operator
from calispan.tasks.targets.recipe import Bounds

# Exporters fill a mask with anything from -10,000 to minus infinity. People also use -100.
_USUAL_SIZE, _LEAST_SIZE, _WIDTHS_AWAY = 1e4, 16, 2
_JOINING, _EXTREME = (Kind.ADD, Kind.SELECT, Kind.CONCAT), re.compile("max|min|topk")
# A softmax gives a score this far below the others less than half of an 8-bit step.
_FAR_BELOW, _JUST_BELOW = 8.0, 1 / 32


class _Fate(Enum):
    SOFTMAX = auto()
    MAXIMUM = auto()
    OTHER = auto()


class Masks(NamedTuple):
    tensors: set[str]
    """Those that hold one, with or without the signal, and their constants."""
    stand_ins: dict[str, Bounds]
    """Ranges that end a little beyond the signal. The mask saturates there, and still loses."""
    harmless: set[str]
    """Those of the `tensors` that only have to lose a maximum, which no stand-in changes."""


def huge_constants(graph: Graph) -> set[str]:
    """Single values that may be masks, or mere bounds."""
    single = (x for x in graph.floats(graph.constants) if set(graph.type_of(x).shape or ()) <= {1})
    return {name for name in single if graph.constants[name].item() <= -_USUAL_SIZE}


def find_masks(graph: Graph, ranges: Mapping[str, Bounds]) -> Masks:
    sizes, signals = _follow(graph, ranges)
    fates: dict[str, set[_Fate]] = defaultdict(set, {x: {_Fate.OTHER} for x in graph.outputs})
    masks: set[str] = set()
    for operator in reversed(graph.operators):
        name, held = operator.name, [x for x in operator.inputs if x in sizes]
        if name in signals and (sizes[name] >= _USUAL_SIZE or _Fate.OTHER not in fates[name]):
            masks.add(name)
        masks.update(held if name in masks else ())
        for each in held if operator.kind is not Kind.MEASURE else ():
            fates[each] |= fates[name] if name in sizes else {_fate(operator, ranges, sizes[each])}
    stand_ins = {}
    for name in masks & signals.keys():
        if _Fate.OTHER not in fates[name] and (ends := signals[name]):
            low, high = ends
            room = _FAR_BELOW if _Fate.SOFTMAX in fates[name] else (high - low) * _JUST_BELOW
            stand_ins[name] = (
                low - room,
                float(np.clip(ranges.get(name, ends)[1], high, high + room)),
            )
    return Masks(masks, stand_ins, {name for name in masks if fates[name] == {_Fate.MAXIMUM}})


def _follow(
    graph: Graph, ranges: Mapping[str, Bounds]
) -> tuple[dict[str, float], dict[str, Bounds | None]]:
    """The size of the large value that each tensor may hold, and the signal that it has joined."""
    inputs = ((name, ranges[name]) for name in graph.inputs if name in ranges)
    sizes = {name: -low for name, (low, high) in inputs if high <= 0 and -low >= _LEAST_SIZE}
    signals: dict[str, Bounds | None] = {}
    for operator in graph.operators:
        kind, name = operator.kind, operator.op_type.lower()
        adds = kind is Kind.ADD or name == "sub"
        joins = adds or kind in _JOINING or name.startswith("pad")
        if not joins and kind not in (*MOVING, Kind.MULTIPLY, Kind.FILL) and name != "neg":
            continue
        given = graph.floats(operator.inputs)
        own = {x: sizes.get(x) or _constant_size(graph, x, adds) for x in given}
        if (size := max(own.values(), default=0)) < _LEAST_SIZE:
            continue
        plain = [ranges.get(x) for x in given if own[x] < _LEAST_SIZE and x not in graph.fixed]
        joined = [signals[x] for x in given if x in signals]
        if not joins and not joined and not all(set(x or ()) <= {-1, 0, 1} for x in plain):
            continue  # It scales a signal, where a mask's constant is switched by a flag.
        if met := joined + plain * joins:
            known = np.array([ends for ends in met if ends]).reshape(-1, 2)
            low, high = known[:, 0].min(initial=np.inf), known[:, 1].max(initial=-np.inf)
            near = max(-low, high) + _WIDTHS_AWAY * (high - low) if len(known) else _USUAL_SIZE - 1
            if size <= near:
                continue
            signals[operator.name] = (float(low), float(high)) if len(known) else None
        sizes |= {x: each for x, each in own.items() if each >= _LEAST_SIZE} | {operator.name: size}
    return sizes, signals


def _constant_size(graph: Graph, name: str, is_added: bool) -> float:
    """What is added to every value alike is an offset."""
    if name not in graph.constants or not (values := np.abs(graph.constants[name])).size:
        return 0
    size = float(np.nan_to_num(values.max()))
    return 0 if is_added and values.min() > size / _LEAST_SIZE else size


def _fate(operator: Operator, ranges: Mapping[str, Bounds], size: float) -> _Fate:
    if operator.kind in (Kind.SOFTMAX, Kind.SIGMOID) or operator.op_type.lower() == "exp":
        return _Fate.SOFTMAX
    wins = max(map(abs, ranges.get(operator.name, (0,)))) > size / 2
    return _Fate.MAXIMUM if _EXTREME.search(operator.op_type.lower()) and not wins else _Fate.OTHER


def with_stand_ins(ranges: Ranges, graph: Graph) -> tuple[Ranges, list[str]]:
    """For a quantizer that cannot be told to leave masks alone. Also says which ranges changed."""
    columns = {graph.name_of(tensor): column for column, tensor in enumerate(ranges.tensors)}
    minima, maxima, usable = ranges.minima.copy(), ranges.maxima.copy(), ranges.usable
    table = {x: (float(minima[i]), float(maxima[i])) for x, i in columns.items() if usable[i]}
    masks, found = find_masks(graph, table), dict[str, Bounds]()
    # A mask that has not met its signal yet only needs a finite range.
    for operator in reversed(graph.operators):
        if operator.name in masks.stand_ins or operator.name in found:
            found |= dict.fromkeys(masks.tensors.intersection(operator.inputs), (-_USUAL_SIZE, 0.0))
    found |= masks.stand_ins
    changed = sorted(x for x in found if x in columns and columns[x] not in ranges.corrected)
    for name in changed:
        minima[columns[name]], maxima[columns[name]] = found[name]
    return replace(ranges, minima=minima, maxima=maxima), changed
