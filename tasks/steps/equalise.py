"""Equalising: widen a tensor's narrow channels in the layer that makes them, to use more steps.

The layers that read them undo it, as in data-free quantization (Nagel et al. 2019), so the model
gains no operator. No channel is widened past its tensor's range, so all ranges still hold.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from calispan.tasks.core.runs import Channels
from calispan.tasks.graph.tied_channels import TiedChannels
from calispan.tasks.steps.protocol import Changes, Evidence
from calispan.tasks.steps.rescaling import NoiseEstimate, Rescaling, Vector
from calispan.tasks.targets.recipe import Bounds, Recipe

NAME, KEEPS_FUNCTION = "equalising", True
NEEDS: tuple[str, ...] = ("layer_channels",)
_MOST_WIDENING, _MARGIN, _SELDOM = 32, 0.25, 0.05
_EXPONENTS = (0, 0.25, 0.5, 0.75, 1)


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    return recipe.with_steps(NAME) if _factors(evidence, recipe) else None


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    widened, rescalings = _factors(evidence, recipe), dict(changes.rescalings)
    for name, layer in evidence.layers.items():
        if name in widened or layer.source in widened:
            inputs = 1 / widened[layer.source] if layer.source in widened else None
            before = rescalings.get(name, Rescaling(layer.axes, inputs))
            rescalings[name] = replace(before, outputs=widened.get(name))
    return replace(changes, rescalings=rescalings, rescaled=frozenset(widened))


def _factors(evidence: Evidence, recipe: Recipe) -> dict[str, Vector]:
    """For the channels of each tensor that is widened. Only rounded ones are."""
    ranges = {name: bounds for name, bounds in recipe.ranges.items() if name in evidence.rounded}
    return evidence.once((NAME, *ranges.items()), partial(_search, evidence, ranges))


def _search(evidence: Evidence, ranges: Mapping[str, Bounds]) -> dict[str, Vector]:
    graph, layers, channels = evidence.graph, evidence.layers, evidence.channels
    weights, activations = evidence.formats
    tied = TiedChannels(graph, layers)
    room = np.full(tied.count, float(_MOST_WIDENING))
    room[0] = 1
    for name, numbers in tied.numbers.items():
        figures = channels(name, tied.axes[name]) if name in ranges else None
        fits = figures and len(figures.minima) == len(numbers)
        own = _room(figures, ranges[name]) if figures and fits else 1
        np.minimum.at(room, numbers, own)

    factors = np.ones(tied.count)
    for group in _groups(tied, room > 1):
        readers = [x for x in layers.values() if x.source in group]
        estimates = {
            x: NoiseEstimate(x.matrix(graph), figures.variances, weights)
            for x in readers
            if (figures := channels(x.source, x.patches.axis))
        }
        noises = [
            sum(
                estimate.noise(
                    room[tied.numbers[x.source]] ** -exponent, activations.noise(*ranges[x.source])
                )
                / estimate.signal
                for x, estimate in estimates.items()
            )
            for exponent in _EXPONENTS
        ]
        numbers = np.concatenate([tied.numbers[name] for name in group])
        factors[numbers] = room[numbers] ** _EXPONENTS[int(np.argmin(noises))]

    return {name: factors[own] for name, own in tied.numbers.items() if (factors[own] > 1).any()}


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
