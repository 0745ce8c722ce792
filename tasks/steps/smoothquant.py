"""Smoothing and shifting: even out the channels of a float tensor before layers quantize it.

Each channel is moved to the middle of its range and divided by a factor, and the layers' weights
and biases undo that. The factors are SmoothQuant's (Xiao et al. 2023), with the exponent chosen for
each tensor, and the shift is that of Outlier Suppression+ (Wei et al. 2023).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calispan.tasks.core.runs import Channels
from calispan.tasks.graph import Kind
from calispan.tasks.graph.edits import InputEdit
from calispan.tasks.graph.layers import Tunable
from calispan.tasks.steps.bias import NAME as BIAS_CORRECTION
from calispan.tasks.steps.protocol import Changes, Evidence
from calispan.tasks.steps.rescaling import (
    NoiseEstimate,
    Rescaling,
    Vector,
    plausible_extremes,
    relative_noise,
)
from calispan.tasks.targets.recipe import Bounds, Recipe

_EXPONENTS = (0.3, 0.5, 0.65, 0.8, 0.9, 1.0)
_WORTH_IT = 0.9  # The added operators take time, so they must cut the noise to this share.
_FAINTEST = 1e-3  # Of the largest. It keeps the factors finite.
NAME, KEEPS_FUNCTION = "smoothing", True
NEEDS: tuple[str, ...] = ("layer_channels", "gram")


class Smoothing(NamedTuple):
    edit: InputEdit
    rescalings: dict[str, Rescaling]
    bounds: Bounds
    """The range of the smoothed tensor."""
    noise: float
    """As estimated for the layers' outputs, over their signal."""
    pays: bool


def propose(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    return proposing(NAME, _paying(evidence), evidence, recipe)


def apply(evidence: Evidence, recipe: Recipe, changes: Changes) -> Changes:
    return applying(_paying(evidence), recipe, changes)


def proposing(
    step: str, offered: Mapping[str, Smoothing], evidence: Evidence, recipe: Recipe
) -> Recipe | None:
    """A smoothing is in a recipe if the tensor that it adds has a range there."""
    added = {
        name + each.edit.suffix: each.bounds
        for name, each in offered.items()
        if name not in evidence.pinned
        and any(recipe.scheme(reader).activations for reader in each.edit.readers)
    }
    # A shift takes the input's mean far from zero, where rounded weights move it most.
    return recipe.with_steps(BIAS_CORRECTION, step, ranges=added) if added else None


def applying(offered: Mapping[str, Smoothing], recipe: Recipe, changes: Changes) -> Changes:
    """Each replaces any earlier smoothing of its tensor."""
    chosen = {x: each for x, each in offered.items() if x + each.edit.suffix in recipe.ranges}
    inputs = {name: each.edit for name, each in chosen.items()}
    layers = {name: own for each in chosen.values() for name, own in each.rescalings.items()}
    return replace(
        changes, inputs={**changes.inputs, **inputs}, rescalings={**changes.rescalings, **layers}
    )


def smoothings(evidence: Evidence) -> dict[str, Smoothing]:
    """The best for each tensor that layers read, unless it has been rounded already."""

    def find() -> dict[str, Smoothing]:
        readers, found = defaultdict(list), {}
        for layer in evidence.layers.values():
            if layer.source not in evidence.rounded:
                readers[layer.source].append(layer)
        for name, own in readers.items():
            figures = evidence.channels(name, own[0].patches.axis)
            alike = len({(layer.patches.axis, len(layer.patches.kernel)) for layer in own}) == 1
            if figures and alike:
                found[name] = best_smoothing(evidence, own, figures)
        return found

    return evidence.once(NAME, find)


def _paying(evidence: Evidence) -> dict[str, Smoothing]:
    return {name: each for name, each in smoothings(evidence).items() if each.pays}


def best_smoothing(
    evidence: Evidence, layers: list[Tunable], figures: Channels, rotation: int = 0
) -> Smoothing:
    """With a `rotation`, `figures` are those of the rotated tensor."""
    graph, (weight_format, activations) = evidence.graph, evidence.formats
    matrices = (Rescaling(x.axes, rotation=rotation).matrix(x.matrix(graph)) for x in layers)
    estimates = [NoiseEstimate(matrix, figures.variances, weight_format) for matrix in matrices]
    low, high = plausible_extremes(figures)
    weights = np.max([estimate.largest_weights for estimate in estimates], axis=0)

    def bounds(factors: Vector, shift: Vector) -> Bounds:
        return min(0.0, ((low - shift) / factors).min()), max(0.0, ((high - shift) / factors).max())

    def noise(choice: tuple[Vector, Vector]) -> float:
        return relative_noise(estimates, choice[0], activations.noise(*bounds(*choice)))

    # A convolution pads with zeros, which a shift would turn into other values.
    shifts = all(layer.operator.kind is Kind.PRODUCT for layer in layers)
    plain = np.ones_like(low), np.zeros_like(low)
    factors, shift = min(_choices(low, high, weights, shifts), key=noise)
    least = noise((factors, shift))
    bottom, top = (activations.headroom * np.array(bounds(factors, shift), np.float32)).tolist()
    if shift.any() and top > bottom:
        shift = _with_means_on_grid(shift, figures.means, factors * activations.step(bottom, top))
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
