"""Equalising: widen a tensor's narrow channels in the layer that makes them, to use more steps.

The layers that read them undo it, as in data-free quantization (Nagel et al. 2019), so the model
gains no operator. No channel is widened past its tensor's range, so all ranges still hold.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.recipe import Bounds
from calispan.tasks.core.runs import Channels
from calispan.tasks.graph import Graph
from calispan.tasks.graph.layers import Tunable
from calispan.tasks.graph.tied_channels import TiedChannels
from calispan.tasks.passes.rescaling import NoiseEstimate, Rescaling, Vector
from calispan.tasks.passes.smoothing import ChannelsOf

_MOST_WIDENING, _MARGIN, _SELDOM = 32, 0.25, 0.05
_EXPONENTS = (0, 0.25, 0.5, 0.75, 1)


class Equalising(NamedTuple):
    rescalings: dict[str, Rescaling]
    tensors: frozenset[str]
    """Those whose values change."""


def equalising(
    graph: Graph,
    layers: Mapping[str, Tunable],
    integer: Collection[str],
    channels: ChannelsOf,
    ranges: Mapping[str, Bounds],
    bits: int,
) -> Equalising:
    """Only tensors among the `integer` ones are changed."""
    tied = TiedChannels(graph, layers)
    room = np.full(tied.count, float(_MOST_WIDENING))
    room[0] = 1
    for name, numbers in tied.numbers.items():
        figures = channels(name, tied.axes[name]) if name in integer and name in ranges else None
        fits = figures and len(figures.minima) == len(numbers)
        own = _room(figures, ranges[name]) if figures and fits else 1
        np.minimum.at(room, numbers, own)

    factors = np.ones(tied.count)
    for group in _groups(tied, room > 1):
        readers = [x for x in layers.values() if x.source in group]
        estimates = {
            x: NoiseEstimate(x.matrix(graph), figures.variances, bits)
            for x in readers
            if (figures := channels(x.source, x.patches.axis))
        }
        noises = [
            sum(
                estimate.noise(room[tied.numbers[x.source]] ** -exponent, _step(ranges[x.source]))
                / estimate.signal
                for x, estimate in estimates.items()
            )
            for exponent in _EXPONENTS
        ]
        numbers = np.concatenate([tied.numbers[name] for name in group])
        factors[numbers] = room[numbers] ** _EXPONENTS[int(np.argmin(noises))]

    widened = {name: factors[own] for name, own in tied.numbers.items() if (factors[own] > 1).any()}
    rescalings = {
        name: Rescaling(
            layer.axes,
            1 / widened[layer.source] if layer.source in widened else None,
            None,
            widened.get(name),
        )
        for name, layer in layers.items()
        if name in widened or layer.source in widened
    }
    return Equalising(rescalings, frozenset(widened))


def _step(ends: Bounds) -> float:
    return (max(ends[1], 0) - min(ends[0], 0)) / 255


def _room(figures: Channels, ends: Bounds) -> Vector:
    """How many times each channel fits into the range. An end at zero belongs to a ReLU."""
    low, high, means = figures.minima, figures.maxima, figures.means
    margin = _MARGIN * (high - low)
    # What barely rises above a ReLU here can rise far on other data, so its size is unknown.
    seldom = (low >= 0) & (means**2 <= _SELDOM * (means**2 + figures.variances))
    reaches = ((low - margin * (low < 0), min(ends[0], 0)), (high + margin, max(ends[1], 0)))
    fullness = np.max([values / end if end else np.zeros(len(low)) for values, end in reaches], 0)
    return np.where(seldom, 1, 1 / np.clip(fullness, 1 / _MOST_WIDENING, 1))


def _groups(tied: TiedChannels, free: NDArray[np.bool_]) -> list[list[str]]:
    """The sets of tensors that share channels which can be widened."""
    groups: list[tuple[list[str], set[int]]] = []
    for name, numbers in tied.numbers.items():
        names, own = [name], set(numbers[free[numbers]].tolist())
        for group in [group for group in groups if not own.isdisjoint(group[1])]:
            groups.remove(group)
            names, own = group[0] + names, own | group[1]
        if own:
            groups.append((names, own))
    return [names for names, _ in groups]
