"""Smoothing and shifting: even out the channels of a float tensor before layers quantize it.

Each channel is moved to the middle of its range and divided by a factor, and the layers' weights
and biases undo that. The factors are SmoothQuant's (Xiao et al. 2023), with the exponent chosen for
each tensor, and the shift is that of Outlier Suppression+ (Wei et al. 2023).
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from calispan.tasks.core.recipe import Bounds
from calispan.tasks.core.runs import Channels
from calispan.tasks.graph import Graph, Kind
from calispan.tasks.graph.edits import InputEdit
from calispan.tasks.graph.layers import Tunable
from calispan.tasks.passes.rescaling import (
    NoiseEstimate,
    Rescaling,
    Vector,
    plausible_extremes,
    relative_noise,
)

_EXPONENTS = (0.3, 0.5, 0.65, 0.8, 0.9, 1.0)
_WORTH_IT = 0.9  # The added operators take time, so they must cut the noise to this share.
_FAINTEST = 1e-3  # Of the largest. It keeps the factors finite.

ChannelsOf = Callable[[str, int], Channels | None]
"""A tensor's finite figures, if they were taken along this axis."""


class Smoothing(NamedTuple):
    edit: InputEdit
    rescalings: dict[str, Rescaling]
    ends: Bounds
    """The range of the smoothed tensor."""
    noise: float
    """As estimated for the layers' outputs, over their signal."""
    pays: bool


def smoothings(
    graph: Graph,
    layers: Mapping[str, Tunable],
    integer: Collection[str],
    channels: ChannelsOf,
    bits: int,
) -> dict[str, Smoothing]:
    """By tensor. One that is among the `integer` ones has been rounded already, so is left."""
    readers = defaultdict(list)
    for layer in layers.values():
        if layer.source not in integer:
            readers[layer.source].append(layer)
    found = {}
    for name, own in readers.items():
        figures = channels(name, own[0].patches.axis)
        alike = len({(layer.patches.axis, len(layer.patches.kernel)) for layer in own}) == 1
        if figures and alike:
            found[name] = best_smoothing(graph, own, figures, bits)
    return found


def best_smoothing(
    graph: Graph, layers: list[Tunable], figures: Channels, bits: int, rotation: int = 0
) -> Smoothing:
    """With a `rotation`, `figures` are those of the rotated tensor."""
    matrices = (Rescaling(x.axes, rotation=rotation).matrix(x.matrix(graph)) for x in layers)
    estimates = [NoiseEstimate(matrix, figures.variances, bits) for matrix in matrices]
    low, high = plausible_extremes(figures)
    weights = np.max([estimate.largest_weights for estimate in estimates], axis=0)

    def ends(factors: Vector, shift: Vector) -> Bounds:
        return min(0.0, ((low - shift) / factors).min()), max(0.0, ((high - shift) / factors).max())

    def noise(choice: tuple[Vector, Vector]) -> float:
        bottom, top = ends(*choice)
        return relative_noise(estimates, choice[0], (top - bottom) / 255)

    # A convolution pads with zeros, which a shift would turn into other values.
    shifts = all(layer.operator.kind is Kind.PRODUCT for layer in layers)
    plain = np.ones_like(low), np.zeros_like(low)
    factors, shift = min(_choices(low, high, weights, shifts), key=noise)
    least = noise((factors, shift))
    bottom, top = np.array(ends(factors, shift), np.float32).tolist()
    if shift.any() and top > bottom:
        shift = _with_means_on_grid(shift, figures.means, factors * (top - bottom) / 255)
    axis, rank = layers[0].patches.axis, len(layers[0].patches.kernel) + 2
    shape = (-1, *[1] * (-1 - axis if axis < 0 else rank - 1 - axis))
    scale, offset = (
        np.asarray(x, np.float32).reshape(shape) for x in (1 / factors, -shift / factors)
    )
    moved = shift if shift.any() else None
    readers = tuple(layer.name for layer in layers)
    return Smoothing(
        InputEdit(readers, scale, None if moved is None else offset, rotation),
        {x.name: Rescaling(x.axes, factors, moved, rotation=rotation) for x in layers},
        (bottom, top),
        least,
        pays=least < _WORTH_IT * noise(plain),
    )


def _choices(
    low: Vector, high: Vector, weights: Vector, shifts: bool
) -> Iterator[tuple[Vector, Vector]]:
    weights = np.maximum(weights, _FAINTEST * weights.max() or 1)
    for shift in (np.zeros_like(low), *([(low + high) / 2] if shifts else [])):
        reach = np.maximum(high - shift, shift - low)
        reach = np.maximum(reach, _FAINTEST * reach.max() or 1)
        yield np.ones_like(low), shift
        for exponent in _EXPONENTS:
            for factors in (reach**exponent, reach**exponent / weights ** (1 - exponent)):
                yield factors / np.median(factors), shift


def _with_means_on_grid(shift: Vector, means: Vector, steps: Vector) -> Vector:
    """A channel with rare spikes rests within one step of its mean. Off the grid, that value would
    be rounded the same way every time, which adds up instead of averaging out.
    """
    return np.asarray(means + np.rint((shift - means) / steps) * steps)
